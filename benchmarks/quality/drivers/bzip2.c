/* Compresses the input, and checks that it decompresses to the same. */

#include "bzlib.h"
#include "driver.h"

enum { BLOCK_SIZE_100K = 2 }; /* small enough that the time does not go to cache misses */

static void work(const char *text, size_t size)
{
    unsigned packed_size = size + size / 100 + 600, unpacked_size = size;
    char *packed = malloc(packed_size), *unpacked = malloc(unpacked_size);
    if (BZ2_bzBuffToBuffCompress(packed, &packed_size, (char *)text, size, BLOCK_SIZE_100K, 0, 0))
        fail("cannot compress");
    digest_bytes(packed, packed_size);
    if (BZ2_bzBuffToBuffDecompress(unpacked, &unpacked_size, packed, packed_size, 0, 0))
        fail("cannot decompress");
    if (unpacked_size != size || memcmp(text, unpacked, size))
        fail("the round trip changed the data");
    free(packed);
    free(unpacked);
}
