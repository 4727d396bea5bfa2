/* Which blocks were sampled: a bit for every eight bytes of address, mapped as it is needed. */

enum { ADDRESS_BITS = 48, REGION_BITS = 29, WORD_BITS = 9, BLOCK_BITS = 3 };

static uint64_t *regions[1 << (ADDRESS_BITS - REGION_BITS)];

INLINE uint64_t **region_of(void *block)
{
    return &regions[((uintptr_t)block >> REGION_BITS) % (sizeof regions / sizeof *regions)];
}

INLINE uint64_t *word_of(uint64_t *region, void *block)
{
    return &region[(uintptr_t)block % (1 << REGION_BITS) >> WORD_BITS];
}

INLINE uint64_t bit_of(void *block)
{
    return 1ull << ((uintptr_t)block >> BLOCK_BITS) % 64;
}

INLINE bool is_tracked(void *block)
{
    uint64_t *region = LOAD(*region_of(block));
    return region && LOAD(*word_of(region, block)) & bit_of(block);
}

static bool track(void *block)
{
    uint64_t **region = region_of(block);
    if (!LOAD(*region)) {
        size_t size = sizeof **region << (REGION_BITS - WORD_BITS);
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        uint64_t *bits = mmap(0, size, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (bits == MAP_FAILED)
            return false;
        if (!__sync_bool_compare_and_swap(region, 0, bits))
            munmap(bits, size);
    }
    __atomic_fetch_or(word_of(*region, block), bit_of(block), __ATOMIC_RELAXED);
    return true;
}

static void untrack(void *block)
{
    __atomic_fetch_and(word_of(*region_of(block), block), ~bit_of(block), __ATOMIC_RELAXED);
}
