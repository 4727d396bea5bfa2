/* Call stacks. libgcc unwinds them; the frame sizes that it finds are remembered, which makes the
 * next walk through the same calls a few loads.
 */

enum { KNOWN_FRAMES = 1 << 15, KNOWN_STACKS = 1 << 13, SIZE_MASK = (1 << 20) - 1, OUTERMOST = 1 };

static uint64_t frame_sizes[KNOWN_FRAMES]; /* a hash of the call, with the size in its low bits */
static uint64_t logged_stacks[KNOWN_STACKS];
static uint64_t unloads; /* salts all hashes: after dlclose, an address may be other code */

struct frame {
    uintptr_t pc, sp;
};

struct walk {
    struct stack *stack;
    int depth;
    struct frame last;
    uintptr_t last_frame_pointer;
};

static uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

static uint64_t frame_key(uintptr_t pc, uintptr_t sp)
{
    return mix(mix(LOAD(unloads) << 48, pc), sp);
}

static uint64_t recall(uint64_t key)
{
    uint64_t entry = LOAD(frame_sizes[key % KNOWN_FRAMES]);
    return (entry ^ key) > SIZE_MASK ? 0 : entry & SIZE_MASK;
}

static void remember(uint64_t key, uint64_t size)
{
    STORE(frame_sizes[key % KNOWN_FRAMES], (key & ~(uint64_t)SIZE_MASK) | size);
}

/* Returns 0 until the frame has been unwound once. */
INLINE uint64_t known_size(struct frame frame)
{
    return recall(frame_key(frame.pc, 0)) ?: recall(frame_key(frame.pc, frame.sp));
}

INLINE uintptr_t known_return_address(struct frame frame)
{
    uint64_t size = known_size(frame);
    return size > OUTERMOST ? ((uintptr_t *)(frame.sp + size))[-1] : 0;
}

/* Only on x86 does a return address always lie just below the caller's stack pointer. */
static void learn_last_frame(struct walk *walk, struct frame caller,
                             struct _Unwind_Context *context)
{
#ifdef __x86_64__
    enum { RBP = 6 };
    struct frame last = walk->last;
    uintptr_t size = caller.sp - last.sp;
    /* A frame with a frame pointer may vary in size (alloca), so it is known at one place only. */
    bool may_vary = walk->last_frame_pointer - last.sp < size;
    int was_interrupted; /* by a signal, and so made no call */
    _Unwind_GetIPInfo(context, &was_interrupted);
    if (walk->depth && !was_interrupted && size <= SIZE_MASK &&
        ((uintptr_t *)caller.sp)[-1] == caller.pc)
        remember(frame_key(last.pc, may_vary ? last.sp : 0), size);
    walk->last_frame_pointer = _Unwind_GetGR(context, RBP);
#endif
}

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *context, void *argument)
{
    struct walk *walk = argument;
    struct frame frame = {_Unwind_GetIP(context), _Unwind_GetCFA(context)};
    if (!walk->depth && frame.pc != walk->last.pc) /* one of the shim's own */
        return _URC_NO_REASON;
    if (!frame.pc || walk->depth == MAX_FRAMES)
        return _URC_END_OF_STACK;
    learn_last_frame(walk, frame, context);
    walk->last = frame;
    walk->stack->frames[walk->depth++] = frame.pc;
    return _URC_NO_REASON;
}

/* This takes kilobytes of stack. */
static void walk_with_libgcc(void *walk)
{
    _Unwind_Backtrace(visit_frame, walk);
}

static int unwind(struct scratch *scratch, struct frame caller)
{
    struct stack *stack = &scratch->stack;
    struct frame frame = caller;
    for (int depth = 0;;) {
        stack->frames[depth++] = frame.pc;
        uint64_t size = known_size(frame);
        if (size == OUTERMOST || depth == MAX_FRAMES)
            return depth;
        if (!size)
            break;
        frame.sp += size;
        frame.pc = ((uintptr_t *)frame.sp)[-1];
    }
    struct walk walk = {.stack = stack, .last = caller};
    call_on_side_stack(scratch, walk_with_libgcc, &walk);
    if (walk.depth < MAX_FRAMES)
        remember(frame_key(walk.last.pc, 0), OUTERMOST);
    return walk.depth ?: 1;
}

/* Returns the id of the caller's stack, which is logged unless it lately was; 0 if it is lost. */
static uint64_t identify_stack(struct frame caller)
{
    struct scratch *scratch = take_scratch();
    if (!scratch) {
        ADD(shared->stack_ring.lost, 1);
        return 0;
    }
    struct stack *stack = &scratch->stack;
    int depth = unwind(scratch, caller);
    uint64_t id = mix(LOAD(unloads), process_salt);
    for (int i = 0; i < depth; i++)
        id = mix(id, stack->frames[i]);
    if (LOAD(logged_stacks[id % KNOWN_STACKS]) != id) {
        memset(stack->frames + depth, 0, (MAX_FRAMES - depth) * sizeof *stack->frames);
        stack->id = id;
        if (log_stack(stack))
            STORE(logged_stacks[id % KNOWN_STACKS], id);
    }
    give_back(scratch);
    return id;
}
