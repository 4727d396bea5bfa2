/* Sorts, hashes and copies for ever, and adds up its work in a shared file.
   usage: overhead FILE threads COUNT | overhead FILE fork COUNT */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KEYS = 256, BUCKETS = 509, JOBS_PER_CHILD = 500 };

static unsigned long *jobs_done;
static volatile unsigned buckets = BUCKETS;

static void sort(unsigned *keys, int count)
{
    if (count < 2)
        return;
    int low = 0, high = count - 1;
    for (unsigned pivot = keys[count / 2]; low <= high;) {
        while (keys[low] < pivot)
            low++;
        while (keys[high] > pivot)
            high--;
        if (low <= high) {
            unsigned key = keys[low];
            keys[low++] = keys[high];
            keys[high--] = key;
        }
    }
    sort(keys, high + 1);
    sort(keys + low, count - low);
}

static unsigned job(unsigned seed)
{
    unsigned keys[KEYS], table[BUCKETS + 8] = {0};
    for (int n = 0; n < KEYS; n++)
        keys[n] = seed = seed * 1664525 + 1013904223;
    sort(keys, KEYS);
    for (int n = 0; n < KEYS - 8; n++)
        memcpy(&table[keys[n] % buckets], &keys[n], 4 + keys[n] % 24);
    __atomic_add_fetch(jobs_done, 1, __ATOMIC_RELAXED);
    return seed + table[seed % BUCKETS];
}

static void *serve(void *forks)
{
    for (unsigned seed = 1;; seed++) {
        if (!forks) {
            seed = job(seed);
        } else if (fork()) {
            wait(NULL);
        } else {
            for (int n = 0; n < JOBS_PER_CHILD; n++)
                seed = job(seed);
            _exit(seed & 1);
        }
    }
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    jobs_done = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    void *forks = strcmp(argv[2], "fork") ? NULL : argv;
    pthread_t thread;
    for (int n = atoi(argv[3]); n > 1; n--)
        pthread_create(&thread, NULL, serve, forks);
    serve(forks);
}
