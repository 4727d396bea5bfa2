/* The calls by which the kernel reads or writes a program's buffers.
 *
 * Their arguments are at most six words, a to f, which are passed on whether they exist or not.
 */

static void transferred_parts(const struct iovec *part, uint64_t size)
{
    for (; size; part++) {
        uint64_t share = part->iov_len < size ? part->iov_len : size;
        transferred(part->iov_base, share);
        size -= share;
    }
}

/* A datagram that was cut can report more bytes than its buffers hold. */
static void transferred_message(const struct msghdr *message, uint64_t size)
{
    uint64_t room = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++)
        room += message->msg_iov[i].iov_len;
    transferred_parts(message->msg_iov, size < room ? size : room);
}

#define BUFFER transferred((void *)b, result)
#define PARTS transferred_parts((void *)b, result)
#define MESSAGE transferred_message((void *)b, result)
#define ITEMS(size) transferred((void *)a, result * size)

#define TRANSFERS(X) \
    X(read, BUFFER) X(pread, BUFFER) X(pread64, BUFFER) X(recv, BUFFER) X(recvfrom, BUFFER) \
    X(write, BUFFER) X(pwrite, BUFFER) X(pwrite64, BUFFER) X(send, BUFFER) X(sendto, BUFFER) \
    X(__read_chk, BUFFER) X(__pread_chk, BUFFER) X(__pread64_chk, BUFFER) \
    X(__recv_chk, BUFFER) X(__recvfrom_chk, BUFFER) \
    X(readv, PARTS) X(preadv, PARTS) X(preadv64, PARTS) X(preadv2, PARTS) X(preadv64v2, PARTS) \
    X(writev, PARTS) X(pwritev, PARTS) X(pwritev64, PARTS) X(pwritev2, PARTS) \
    X(pwritev64v2, PARTS) X(recvmsg, MESSAGE) X(sendmsg, MESSAGE) X(getrandom, ITEMS(1)) \
    X(fread, ITEMS(b)) X(fread_unlocked, ITEMS(b)) X(fwrite, ITEMS(b)) \
    X(fwrite_unlocked, ITEMS(b)) X(__fread_chk, ITEMS(c)) X(__fread_unlocked_chk, ITEMS(c))

typedef long transfer(long a, long b, long c, long d, long e, long f);

#define DEFINE_TRANSFER(name, note) \
    static transfer *next_##name; \
    EXPORT transfer own_##name __asm__(#name); \
    long own_##name(long a, long b, long c, long d, long e, long f) \
    { \
        transfer *next = next_##name ?: (transfer *)dlsym(RTLD_NEXT, #name); \
        long result = next ? next(a, b, c, d, e, f) : (errno = ENOSYS, -1); \
        if (result > 0) \
            note; \
        return result; \
    }
TRANSFERS(DEFINE_TRANSFER)

/* Beforehand, as a signal handler may call these functions but not dlsym. */
static void find_transfers(void)
{
#define FIND_TRANSFER(name, note) FIND_NEXT(name)
    TRANSFERS(FIND_TRANSFER)
}
