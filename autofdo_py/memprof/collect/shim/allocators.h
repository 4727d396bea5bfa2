/* The C allocation functions. Each calls the next of its name: libc's, or another allocator's. */

#define C_FUNCTIONS(X) \
    X(calloc) X(realloc) X(free) X(posix_memalign) X(aligned_alloc) X(memalign) X(valloc) \
    X(pvalloc) X(dlclose) X(malloc)

#define DECLARE_NEXT(name) static __typeof__(name) *next_##name;
C_FUNCTIONS(DECLARE_NEXT)

static void find_operators(bool in_plugins);

/* Some versions of dlsym call calloc, but they can do without.
 *
 * The operators are settled here too: another library's constructor may load a plug-in before ours
 * has run, but dlopen allocates before it binds any symbol.
 */
static RARE bool find_c_functions(void)
{
    if (thread.busy)
        return false;
    thread.busy = true;
#define FIND_NEXT(name) next_##name = dlsym(RTLD_NEXT, #name);
    C_FUNCTIONS(FIND_NEXT)
    find_operators(false);
    thread.busy = false;
    return true;
}

INLINE bool is_ready(void)
{
    return next_malloc || find_c_functions();
}

/* `nested` is cleared by the inner call, not only on the way out, which an exception skips. */
INLINE bool leave_nested(void)
{
    if (!thread.nested)
        return false;
    thread.nested = false;
    return true;
}

#define ALLOCATE(size, call) ({ \
    bool is_inner = leave_nested(), can_call = is_ready(); \
    thread.nested = !is_inner; \
    void *new_block = can_call ? (call) : NULL; \
    thread.nested = false; \
    is_inner ? new_block : allocated(new_block, size, CALLER); \
})

static RARE void *sampled_malloc(size_t size, struct frame caller)
{
    return is_ready() ? sample(next_malloc(size), size, caller) : NULL;
}

/* Deciding first lets the usual call end in a jump. No lane lets one pass before we are ready. */
EXPORT void *malloc(size_t size)
{
    if (leave_nested() || passes_unsampled(CALLER, size))
        return next_malloc(size);
    return sampled_malloc(size, CALLER);
}

static RARE void release_and_free(void *block)
{
    if (is_tracked(block))
        release(block);
    if (is_ready())
        next_free(block);
}

EXPORT void free(void *block)
{
    (is_tracked(block) || !next_free ? release_and_free : next_free)(block);
}

EXPORT void *calloc(size_t count, size_t size)
{
    return ALLOCATE(count * size, next_calloc(count, size));
}

/* The old block ends and a new one begins, even in the same place, unless there is no room. */
INLINE void *resize(void *old, size_t size)
{
    if (!is_tracked(old))
        return next_realloc(old, size);
    uint64_t time = now();
    untrack(old);
    void *block = next_realloc(old, size);
    if (block || !size)
        log_free(old, time);
    else
        track(old);
    return block;
}

EXPORT void *realloc(void *old, size_t size)
{
    return ALLOCATE(size, resize(old, size));
}

EXPORT void *reallocarray(void *old, size_t count, size_t size)
{
    size_t total;
    if (__builtin_mul_overflow(count, size, &total)) {
        errno = ENOMEM;
        return NULL;
    }
    return ALLOCATE(total, resize(old, total));
}

EXPORT int posix_memalign(void **result, size_t alignment, size_t size)
{
    int error = ENOMEM;
    ALLOCATE(size, (error = next_posix_memalign(result, alignment, size)) ? NULL : *result);
    return error;
}

EXPORT void *aligned_alloc(size_t alignment, size_t size)
{
    return ALLOCATE(size, next_aligned_alloc(alignment, size));
}

EXPORT void *memalign(size_t alignment, size_t size)
{
    return ALLOCATE(size, next_memalign(alignment, size));
}

EXPORT void *valloc(size_t size)
{
    return ALLOCATE(size, next_valloc(size));
}

EXPORT void *pvalloc(size_t size)
{
    return ALLOCATE(size, next_pvalloc(size));
}

EXPORT int dlclose(void *library)
{
    int result = is_ready() ? next_dlclose(library) : -1;
    ADD(unloads, 1);
    return result;
}
