/* Writing to the log: two rings in memory that all processes share with ../allocation_log.py.
 *
 * No descriptor stays open and no lock is taken, so the program may close, fork or die at will.
 */

#define LOG_VARIABLE "AUTOFDO_PY_ALLOCATION_LOG"
#define LOG_NAME "/memfd:autofdo-py-allocations"

enum { EVENT_SLOTS = 1 << 17, STACK_SLOTS = 1 << 13, MAX_FRAMES = 60 };
enum { PAUSE_NS = 1000000, MAX_PAUSES = 1000 };
enum kind { ALLOCATED, FREED, TRANSFERRED };

struct event {
    uint64_t check;
    uint32_t pid, kind;
    uint64_t time, address, size, stack;
    double weight;
};

struct stack {
    uint64_t check, pid, time, id, frames[MAX_FRAMES];
};

struct ring {
    uint64_t head, tail, stalled_at, lost;
};

static struct log {
    struct ring event_ring, stack_ring;
    uint64_t allocated_bytes, extra_samples;
    struct event events[EVENT_SLOTS];
    struct stack stacks[STACK_SLOTS];
} *shared;

static uint32_t own_pid;
static uint64_t process_salt; /* tells apart the programs that one pid runs in turn */

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void identify_process(void)
{
    own_pid = getpid();
    process_salt = now() ^ (uint64_t)own_pid << 40;
}

/* Raw system calls here and below, as the library's are points where a thread can be cancelled. */
static void open_log(void)
{
    const char *path = getenv(LOG_VARIABLE);
    char name[sizeof LOG_NAME - 1];
    /* The path is under /proc/PID, which passes to a stranger once the reader has gone. */
    if (!path || readlink(path, name, sizeof name) != sizeof name ||
        memcmp(name, LOG_NAME, sizeof name))
        return;
    long fd = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return;
    void *memory = mmap(0, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    syscall(SYS_close, fd);
    identify_process();
    if (memory != MAP_FAILED)
        shared = memory;
}

/* A full ring is waited for, but only once if the reader stands still: it may be dead. */
static bool reserve(struct ring *ring, uint64_t slots, uint64_t *index)
{
    for (int pauses = 0;;) {
        uint64_t tail = __atomic_load_n(&ring->tail, __ATOMIC_ACQUIRE);
        *index = LOAD(ring->head);
        if (*index - tail < slots) {
            if (__sync_bool_compare_and_swap(&ring->head, *index, *index + 1))
                return true;
        } else if (LOAD(ring->stalled_at) == tail + slots || pauses++ == MAX_PAUSES) {
            STORE(ring->stalled_at, tail + slots);
            ADD(ring->lost, 1);
            return false;
        } else {
            int saved_errno = errno;
            syscall(SYS_nanosleep, &(struct timespec){0, PAUSE_NS}, 0);
            errno = saved_errno;
        }
    }
}

/* The first word sums the others and the index, so the reader knows a whole record from a part. */
static bool append(struct ring *ring, void *slots, uint64_t count, const void *record, size_t size)
{
    uint64_t index;
    if (!reserve(ring, count, &index))
        return false;
    uint64_t *slot = (uint64_t *)((char *)slots + index % count * size), check = index + 1;
    for (size_t word = 1; word < size / 8; word++)
        check += slot[word] = ((const uint64_t *)record)[word];
    __atomic_store_n(slot, check, __ATOMIC_RELEASE);
    return true;
}

static bool log_event(struct event event)
{
    event.pid = own_pid;
    return append(&shared->event_ring, shared->events, EVENT_SLOTS, &event, sizeof event);
}

static bool log_stack(struct stack *stack)
{
    stack->pid = own_pid;
    stack->time = now();
    return append(&shared->stack_ring, shared->stacks, STACK_SLOTS, stack, sizeof *stack);
}
