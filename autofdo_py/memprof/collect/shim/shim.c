/* A library to preload, which logs a sample of a program's allocations and changes nothing else.
 *
 * The headers are its parts. They are one unit so that the usual malloc is a few instructions.
 */

#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define RARE __attribute__((noinline))
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)
#define ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_RELAXED)
#define CALLER \
    ((struct frame){(uintptr_t)__builtin_return_address(0), (uintptr_t)__builtin_dwarf_cfa()})

/* Each part uses those before it. */
#include "log.h"
#include "scratch.h"
#include "stacks.h"
#include "tracked.h"
#include "sampling.h"
#include "allocators.h"
#include "operators.h"
#include "transfers.h"

static __attribute__((constructor)) void begin(void)
{
    int saved_errno = errno;
    is_ready();
    thread.busy = true;
    has_log();
    pthread_atfork(NULL, NULL, begin_child);
    find_transfers();
    shorten_standard_operators();
    thread.busy = false;
    errno = saved_errno;
}
