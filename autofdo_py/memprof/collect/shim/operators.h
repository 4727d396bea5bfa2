/* Every operator new and delete, by its mangled name. jemalloc's and tcmalloc's do not call malloc.
 *
 * Their further arguments are at most two words, which are passed on whether they exist or not.
 * Exceptions pass through, since there is nothing to clean up.
 *
 * We stand in only for operators that are in the global scope, where all callers get the same one.
 * Without those, as in a C program, each plug-in binds to its own or its C++ library's. The caller
 * cannot be told at run time, since `delete` is often a tail call. So we withdraw our definitions,
 * leave the binding to the loader, and see the blocks when these operators call malloc.
 */

#define ALIGNED "St11align_val_t"
#define NOTHROW "RKSt9nothrow_t"

#define NEW_FORMS(X, name, symbol) \
    X(name, symbol) X(name##_nothrow, symbol NOTHROW) X(name##_aligned, symbol ALIGNED) \
    X(name##_aligned_nothrow, symbol ALIGNED NOTHROW)
#define DELETE_FORMS(X, name, symbol) \
    NEW_FORMS(X, name, symbol) X(name##_sized, symbol "m") \
    X(name##_sized_aligned, symbol "m" ALIGNED)
#define NEWS(X) NEW_FORMS(X, new, "_Znwm") NEW_FORMS(X, new_array, "_Znam")
#define DELETES(X) DELETE_FORMS(X, delete, "_ZdlPv") DELETE_FORMS(X, delete_array, "_ZdaPv")

typedef void *operator(uintptr_t, uintptr_t, uintptr_t);

/* Until it is found, each operator's next is a stub that looks for them all. */
#define DECLARE_OPERATOR(name, symbol) \
    EXPORT operator name __asm__(symbol); \
    static operator own_##name __attribute__((alias(symbol))); \
    static operator find_##name, *next_##name = find_##name;
NEWS(DECLARE_OPERATOR)
DELETES(DECLARE_OPERATOR)

static const char *file_of(const void *address)
{
    Dl_info owner;
    return dladdr(address, &owner) ? owner.dli_fname : "";
}

static bool is_own(const void *address)
{
    return file_of(address) == file_of(&shared);
}

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

static ElfW(Sym) *own_symbols(void)
{
    const ElfW(Dyn) *entry = _DYNAMIC;
    while (entry->d_tag != DT_SYMTAB)
        entry++;
    /* glibc has added the load address to the entry, and musl has not. */
    uintptr_t base = (uintptr_t)&__ehdr_start, table = entry->d_un.d_ptr;
    return (ElfW(Sym) *)(table < base ? base + table : table);
}

/* The symbols are in the first segment, which with some linkers holds the code too. */
static int protection_of_symbols(void)
{
    const ElfW(Phdr) *segment = (void *)((uintptr_t)&__ehdr_start + __ehdr_start.e_phoff);
    while (segment->p_type != PT_LOAD)
        segment++;
    return segment->p_flags & PF_X ? PROT_READ | PROT_EXEC : PROT_READ;
}

/* The loader passes over a symbol without a value (check_match in glibc's dl-lookup.c). */
static void withdraw(operator *own)
{
    ElfW(Sym) *symbol = own_symbols();
    while (symbol->st_value != (uintptr_t)own - (uintptr_t)&__ehdr_start)
        symbol++;
    void *page = (void *)((uintptr_t)&symbol->st_value & -getauxval(AT_PAGESZ));
    if (!mprotect(page, 1, protection_of_symbols() | PROT_WRITE)) {
        symbol->st_value = 0;
        mprotect(page, 1, protection_of_symbols());
    }
}

/* For a plug-in that was bound to us before we could withdraw. That takes a program with a malloc
 * of its own, and a library that loads the plug-in in its constructor.
 */
static void *find_in_plugins(const char *symbol)
{
    for (struct link_map *each = _r_debug.r_map->l_next; each; each = each->l_next) {
        void *library = dlopen(each->l_name, RTLD_LAZY | RTLD_NOLOAD);
        if (!library)
            continue;
        void *found = dlsym(library, symbol);
        next_dlclose(library);
        if (found && !is_own(found)) {
            dlopen(file_of(found), RTLD_LAZY | RTLD_NOLOAD); /* so that it is never unloaded */
            return found;
        }
    }
    return NULL;
}

static void find_operators(bool in_plugins)
{
    int saved_errno = errno;
    bool was_nested = leave_nested(), was_busy = thread.busy;
    thread.busy = true;
#define FIND_OPERATOR(name, symbol) \
    if (next_##name == find_##name) { \
        void *found = in_plugins ? find_in_plugins(symbol) : dlsym(RTLD_NEXT, symbol); \
        if (found) \
            next_##name = found; \
        else if (!in_plugins) \
            withdraw(own_##name); \
    }
    NEWS(FIND_OPERATOR)
    DELETES(FIND_OPERATOR)
    /* What was not found is no error of the program's. A success clears it, and unlike dlerror
     * takes no lock of the locale's, which the caller of malloc may hold. */
    dlsym(RTLD_NEXT, "malloc");
    thread.busy = was_busy;
    thread.nested = was_nested;
    errno = saved_errno;
}

static operator *library_new;

static void *plain_new(uintptr_t size, uintptr_t second, uintptr_t third)
{
    return next_malloc(size ?: 1) ?: library_new(size, second, third);
}

/* Unless something replaces them, libstdc++'s operators only lead back here, up to three times. */
static void shorten_standard_operators(void)
{
    operator **usual[] = {&next_new,          &next_new_array,    &next_delete,
                          &next_delete_array, &next_delete_sized, &next_delete_array_sized};
    for (size_t i = 0; i < sizeof usual / sizeof *usual; i++)
        if (!strstr(file_of(*usual[i]), "/libstdc++.so"))
            return;
    const char *passed[] = {"malloc", "free", "_Znwm", "_ZdlPv", "_ZdaPv"};
    for (size_t i = 0; i < sizeof passed / sizeof *passed; i++)
        if (!is_own(dlsym(RTLD_DEFAULT, passed[i])))
            return;
    library_new = next_new;
    for (size_t i = 0; i < sizeof usual / sizeof *usual; i++)
        *usual[i] = i < 2 ? plain_new : (operator *)next_free;
}

#define DEFINE_STUB(name, symbol) \
    static void *find_##name(uintptr_t first, uintptr_t second, uintptr_t third) \
    { \
        if (is_ready() && next_##name == find_##name) \
            find_operators(true); \
        if (next_##name == find_##name) \
            abort(); /* as the loader would have, for a symbol that nothing defines */ \
        return next_##name(first, second, third); \
    }
NEWS(DEFINE_STUB)
DELETES(DEFINE_STUB)

#define DEFINE_NEW(name, symbol) \
    void *name(uintptr_t size, uintptr_t second, uintptr_t third) \
    { \
        if (thread.nested) \
            return next_##name(size, second, third); \
        thread.nested = true; \
        void *block = next_##name(size, second, third); \
        thread.nested = false; \
        return allocated(block, size, CALLER); \
    }
NEWS(DEFINE_NEW)

static RARE void *release_and_delete(uintptr_t block, uintptr_t second, uintptr_t third,
                                     operator *next)
{
    release((void *)block);
    return next(block, second, third);
}

#define DEFINE_DELETE(name, symbol) \
    void *name(uintptr_t block, uintptr_t second, uintptr_t third) \
    { \
        if (is_tracked((void *)block)) \
            return release_and_delete(block, second, third, next_##name); \
        return next_##name(block, second, third); \
    }
DELETES(DEFINE_DELETE)
