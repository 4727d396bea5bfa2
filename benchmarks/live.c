/* live MILLIONS: after a line of input, a child and two threads each take that many steps of
 * branchy work. It prints "ready" first, and at the end the seconds that the work took.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long steps;

static unsigned next(unsigned *state)
{
    *state = *state * 1664525 + 1013904223;
    return *state >> 8;
}

__attribute__((noipa)) static unsigned divisor(unsigned a, unsigned b)
{
    while (b) {
        unsigned rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

__attribute__((noipa)) static unsigned collatz(unsigned n)
{
    unsigned length = 0;
    for (; n > 1; length++) {
        if (n & 1)
            n = 3 * n + 1;
        else
            n /= 2;
    }
    return length;
}

__attribute__((noipa)) static void insert(unsigned *sorted, int length, unsigned value)
{
    while (length && sorted[length - 1] > value) {
        sorted[length] = sorted[length - 1];
        length--;
    }
    sorted[length] = value;
}

static void *work(void *role)
{
    unsigned state = 1, sorted[64];
    for (long i = 0; i < steps; i++) {
        unsigned value = next(&state);
        if ((value >> 12) % 8 <= (unsigned long)role)
            divisor(value, next(&state));
        else if (value % 5 == 0)
            collatz(value % 100);
        insert(sorted, i % 64, value);
    }
    return 0;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    steps = argc > 1 ? atol(argv[1]) * 1000000 : 0;
    puts("ready");
    fflush(stdout);
    getchar();
    double start = now();
    if (fork() == 0) {
        work((void *)0);
        _exit(0);
    }
    pthread_t thread;
    pthread_create(&thread, 0, work, (void *)2);
    work((void *)5);
    pthread_join(thread, 0);
    wait(0);
    printf("%f\n", now() - start);
}
