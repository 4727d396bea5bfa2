/* Memory to work in, so that we take next to nothing of a thread's stack, which may be nearly full.
 *
 * There are as many areas as threads have needed at one time. None is ever unmapped.
 */

struct scratch {
    _Alignas(16) char side_stack[60 << 10];
    struct stack stack;
    struct scratch *next;
    bool is_taken;
};

static struct scratch *take_scratch(void)
{
    static struct scratch *first;
    struct scratch *each = __atomic_load_n(&first, __ATOMIC_ACQUIRE);
    for (; each; each = each->next)
        if (!LOAD(each->is_taken) && !__atomic_test_and_set(&each->is_taken, __ATOMIC_ACQUIRE))
            return each;
    each = mmap(0, sizeof *each, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (each == MAP_FAILED)
        return NULL;
    each->is_taken = true;
    do
        each->next = LOAD(first);
    while (!__sync_bool_compare_and_swap(&first, each->next, each));
    return each;
}

static void give_back(struct scratch *scratch)
{
    __atomic_clear(&scratch->is_taken, __ATOMIC_RELEASE);
}

/* The frame pointer leads an unwinder back to the first stack, which makecontext would not. */
__attribute__((visibility("hidden"))) void call_on_stack(void *argument, void (*function)(void *),
                                                         void *top);
__asm__(".pushsection .text\n"
        ".p2align 4\n"
        ".globl call_on_stack\n"
        ".hidden call_on_stack\n"
        ".type call_on_stack, %function\n"
        "call_on_stack:\n"
        ".cfi_startproc\n"
#ifdef __x86_64__
        "push %rbp\n"
        ".cfi_def_cfa_offset 16\n"
        ".cfi_offset %rbp, -16\n"
        "mov %rsp, %rbp\n"
        ".cfi_def_cfa_register %rbp\n"
        "mov %rdx, %rsp\n"
        "call *%rsi\n"
        "leave\n"
        ".cfi_def_cfa %rsp, 8\n"
#else
        "stp x29, x30, [sp, -16]!\n"
        ".cfi_def_cfa_offset 16\n"
        ".cfi_offset x29, -16\n"
        ".cfi_offset x30, -8\n"
        "mov x29, sp\n"
        ".cfi_def_cfa_register x29\n"
        "mov sp, x2\n"
        "blr x1\n"
        "mov sp, x29\n"
        "ldp x29, x30, [sp], 16\n"
        ".cfi_def_cfa sp, 0\n"
        ".cfi_restore x29\n"
        ".cfi_restore x30\n"
#endif
        "ret\n"
        ".cfi_endproc\n"
        ".size call_on_stack, . - call_on_stack\n"
        ".popsection");

/* Signals wait meanwhile: a handler, such as a garbage collector's, expects the thread's stack. */
static void call_on_side_stack(struct scratch *scratch, void (*function)(void *), void *argument)
{
    uint64_t all = UINT64_MAX, before;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    call_on_stack(argument, function, scratch->side_stack + sizeof scratch->side_stack);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof all);
}
