/* The main program of every driver: `driver INPUT ROUNDS` calls work() on the input ROUNDS times
   and prints a digest of the results, by which a miscompiled variant shows itself. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void work(const char *text, size_t size);

static uint64_t digest;

static void fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static inline void digest_number(uint64_t number)
{
    digest = (digest ^ digest >> 29 ^ number) * 0x9e3779b97f4a7c15u;
}

/* A word at a time, so that the time goes to the program being measured. */
static inline void digest_bytes(const void *bytes, size_t size)
{
    const unsigned char *at = (const unsigned char *)bytes;
    uint64_t word = 0;
    for (; size >= sizeof word; size -= sizeof word, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        digest_number(word);
    }
    while (size--)
        word = word << 8 | *at++;
    digest_number(word);
}

int main(int argc, char **argv)
{
    FILE *file = argc == 3 ? fopen(argv[1], "rb") : NULL;
    if (!file || fseek(file, 0, SEEK_END))
        fail("usage: driver INPUT ROUNDS");
    size_t size = ftell(file);
    char *text = (char *)calloc(size + 1, 1);
    rewind(file);
    if (!text || fread(text, 1, size, file) != size)
        fail("cannot read the input");
    for (int rounds = atoi(argv[2]); rounds > 0; rounds--)
        work(text, size);
    printf("%016llx\n", (unsigned long long)digest);
    return 0;
}
