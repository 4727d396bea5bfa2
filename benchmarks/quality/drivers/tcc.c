/* Compiles C to object files in memory. The input is units separated by form feeds. */

#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"
#include "libtcc.h"

static void compile(const char *unit)
{
    int object = memfd_create("object", 0);
    char path[32], bytes[1 << 16];
    snprintf(path, sizeof path, "/proc/self/fd/%d", object);
    TCCState *state = tcc_new();
    tcc_set_options(state, "-nostdinc -nostdlib -w");
    tcc_set_output_type(state, TCC_OUTPUT_OBJ);
    if (tcc_compile_string(state, unit) || tcc_output_file(state, path))
        fail("cannot compile");
    tcc_delete(state);
    for (ssize_t size; (size = read(object, bytes, sizeof bytes)) > 0;)
        digest_bytes(bytes, size);
    close(object);
}

static void work(const char *text, size_t size)
{
    for (size_t at = 0, length; at < size; at += length + 1) {
        length = strcspn(text + at, "\f");
        char *unit = strndup(text + at, length);
        compile(unit);
        free(unit);
    }
}
