/* Choosing the allocations to log, and how many each stands for.
 *
 * A thread's allocations are dealt into lanes by their caller. A lane's bytes are cut into gaps,
 * and one random byte of each gap is sampled, so a caller's total is right to within one gap.
 * The gap is a fixed share of all bytes allocated so far: a small program is logged whole, and
 * the number of samples grows only with the logarithm of a large one's bytes.
 */

enum {
    GAPS_IN_TOTAL = 1 << 15,
    /* A lane that is little used has shorter gaps, while the extra samples last. */
    GAPS_IN_LANE = 64,
    MAX_EXTRA_SAMPLES = 1 << 16,
    LANE_BITS = 7,
    LANE_SETS = 1 << 10,
    BLOCK_OVERHEAD = 64, /* by their bytes alone, small blocks would be too seldom sampled */
    SMALL_BLOCK = 16,    /* all below twice this are one size class */
    TRANSFER_GAP = 1 << 20,
};

struct lane {
    uint64_t until_sample;
    uint32_t gap, after_sample;
};

/* Not thread-local, as the C library would take their room from each thread's stack. Threads get
 * the sets in turn. Two that come to share one may overwrite each other's progress, which moves a
 * sample but does no other harm. The first set stays empty, and so lets no allocation pass.
 */
static _Alignas(64) struct lane lanes[1 + LANE_SETS][1 << LANE_BITS];

static __thread __attribute__((tls_model("initial-exec"))) struct {
    bool busy;   /* in the shim, whose own allocations do not count */
    bool nested; /* in an allocator that may call another, which must not count the block again */
    uint32_t lane_set; /* 0 until the first allocation */
    uint64_t random, transferred, next_transfer;
} thread;

static uint64_t random_below(uint64_t limit)
{
    thread.random = (thread.random ?: now()) * 6364136223846793005 + 1442695040888963407;
    return (thread.random >> 32) * limit >> 32;
}

/* Returns the distance from the gap's start to its sampled byte. */
static uint64_t begin_gap(struct lane *lane, uint64_t bytes_since_last)
{
    uint64_t gap = LOAD(shared->allocated_bytes) / GAPS_IN_TOTAL;
    uint64_t shorter = lane->gap + bytes_since_last / GAPS_IN_LANE;
    if (shorter < gap && LOAD(shared->extra_samples) < MAX_EXTRA_SAMPLES) {
        ADD(shared->extra_samples, 1);
        gap = shorter;
    }
    lane->gap = gap < UINT32_MAX ? gap + 1 : UINT32_MAX;
    lane->after_sample = random_below(lane->gap);
    return lane->gap - lane->after_sample;
}

/* Returns the bytes that an allocation stands for, which are 0 if it is not sampled after all. */
static uint64_t weigh(struct lane *lane, uint64_t bytes)
{
    if (!lane->gap)
        lane->until_sample = begin_gap(lane, 0);
    if (bytes >= 2ull * lane->gap) { /* sure to be sampled, so it stands for itself */
        lane->until_sample = begin_gap(lane, bytes);
        return bytes;
    }
    uint64_t weight = 0;
    while (lane->until_sample <= bytes) {
        weight += lane->gap;
        lane->until_sample += lane->after_sample;
        lane->until_sample += begin_gap(lane, lane->gap);
    }
    lane->until_sample -= bytes;
    return weight;
}

/* Libraries allocate before our constructor runs, and the loader before there is an environment. */
static bool has_log(void)
{
    static bool has_tried;
    if (!has_tried && environ) {
        has_tried = true;
        open_log();
    }
    return shared;
}

static void log_allocation(void *block, size_t size, struct frame caller, double weight)
{
    uint64_t stack = identify_stack(caller);
    struct event event = {0, 0, ALLOCATED, now(), (uintptr_t)block, size, stack, weight};
    if (!track(block))
        ADD(shared->event_ring.lost, 1);
    else if (!log_event(event))
        untrack(block);
}

/* Callers that share a lane get its samples by chance, and so have noisy totals. Those that share a
 * wrapper of malloc differ in its return address. Behind more wrappers, most differ in the stack
 * pointer or the size.
 */
INLINE struct lane *lane_of(struct frame caller, size_t size)
{
    uint32_t key = caller.pc + (caller.sp << 8) + (known_return_address(caller) << 6) +
                   __builtin_clzl(size | SMALL_BLOCK);
    return &lanes[thread.lane_set][key * 0x9e3779b1 >> (32 - LANE_BITS)];
}

static RARE void *sample(void *block, size_t size, struct frame caller)
{
    static uint32_t threads;
    if (!block || thread.busy)
        return block;
    int saved_errno = errno;
    thread.busy = true;
    thread.lane_set = thread.lane_set ?: 1 + ADD(threads, 1) % LANE_SETS;
    struct lane *lane = lane_of(caller, size), own_copy = *lane;
    uint64_t bytes = size + BLOCK_OVERHEAD, weight = has_log() ? weigh(&own_copy, bytes) : 0;
    if (!shared && environ)
        own_copy.until_sample = UINT64_MAX;
    *lane = own_copy;
    if (weight) {
        ADD(shared->allocated_bytes, weight);
        log_allocation(block, size, caller, (double)weight / bytes);
    }
    thread.busy = false;
    errno = saved_errno;
    return block;
}

INLINE bool passes_unsampled(struct frame caller, size_t size)
{
    struct lane *lane = lane_of(caller, size);
    uint64_t until_sample = LOAD(lane->until_sample);
    if (__builtin_expect(size + BLOCK_OVERHEAD >= until_sample, 0))
        return false;
    STORE(lane->until_sample, until_sample - size - BLOCK_OVERHEAD);
    return true;
}

INLINE void *allocated(void *block, size_t size, struct frame caller)
{
    return !block || passes_unsampled(caller, size) ? block : sample(block, size, caller);
}

static void log_free(void *block, uint64_t time)
{
    log_event((struct event){.kind = FREED, .time = time, .address = (uintptr_t)block});
}

/* Call it before the block is given back, or another thread could have it already. */
static RARE void release(void *block)
{
    untrack(block);
    log_free(block, now());
}

/* Bytes that the kernel read or wrote for the program, which no sample of user code would show. */
static void transferred(const void *buffer, uint64_t size)
{
    if (!shared || !size || (thread.transferred += size) < thread.next_transfer)
        return;
    log_event((struct event){0, 0, TRANSFERRED, now(), (uintptr_t)buffer, thread.transferred});
    thread.transferred = 0;
    thread.next_transfer = random_below(2 * TRANSFER_GAP);
}

/* Children that kept their parent's place in each gap would all sample the same allocations. */
static void begin_child(void)
{
    identify_process();
    thread.random = 0;
    memset(lanes[thread.lane_set], 0, sizeof *lanes);
}
