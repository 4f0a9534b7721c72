/* Data moves between global and shared memory in aligned 16-byte pieces, whatever its own length
 * and alignment. A copy keeps its offset from a 16-byte boundary, so that loads need no registers
 * and a whole tile is on its way at once. */
#ifndef SOFTDOT_CUDA_SOFTMAX_STAGING_CUH
#define SOFTDOT_CUDA_SOFTMAX_STAGING_CUH

#include "cuda/softmax/finish.cuh"

namespace sd {

using piece = pack<SOFTDOT_F32, 4>;

SD_DEVICE int past_piece(const char *global) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(global) % 16);
}

SD_DEVICE char *mirror(int offset, const char *global) {
    return dynamic_shared() + offset + past_piece(global);
}

template <softdot_dtype Type>
SD_DEVICE void copy_element(char *to, const char *from) {
    pack<Type, 1> element;
    element.load(from);
    element.store(to);
}

/* Whether these bytes are all within a dense view. A piece that is may be read whole. */
SD_DEVICE bool within_dense(const sd_softmax_args &a, int view, const char *from, int64_t bytes) {
    return a.staging.dense_bytes[view] > 0 && from >= a.p.data[view] &&
           from - a.p.data[view] + bytes <= a.staging.dense_bytes[view];
}

/* Copies the bytes from `begin` to `end` of a piece. */
template <softdot_dtype Type>
SD_DEVICE void fetch_part(char *to, const char *from, int begin, int end) {
#pragma unroll 1
    for (int at = begin; at < end; at = (at | 3) + 1)
        if (at % 4 == 0 && at + 4 <= end)
            copy_4_async(to + at, from + at);
        else
            copy_element<Type>(to + at, from + at);
}

/* Whole warps that work on one run of memory. */
struct copiers {
    int rank, size;
};

SD_DEVICE copiers whole_block() {
    return {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)};
}

/* Calls whole(offset) for each aligned 16 bytes of a run, and element(offset) for the rest. */
template <int Bytes, class Whole, class Element>
SD_DEVICE void cover(copiers t, const char *global, int bytes, Whole whole, Element element) {
    const int head = min(-past_piece(global) & 15, bytes), tail = head + ((bytes - head) & ~15);
#pragma unroll 1
    for (int offset = head + 16 * t.rank; offset < tail; offset += 16 * t.size)
        whole(offset);
    const int own = t.rank < 16 ? t.rank * Bytes : tail + (t.rank - 16) * Bytes;
    if (own < (t.rank < 16 ? head : bytes))
        element(own);
}

/* Reads 16 bytes from any element of shared memory, and up to eight more on either side. */
template <softdot_dtype Type>
struct unaligned_reader {
    const char *base;
    uint32_t past;

    SD_DEVICE explicit unaligned_reader(const char *from)
        : base(from - shared_address(from) % 8), past(shared_address(from) % 8) {}

    /* `offset` is a multiple of 8. */
    SD_DEVICE piece at(int offset) const {
        const auto *pairs = reinterpret_cast<const uint2 *>(base + offset);
        const uint2 low = pairs[0], middle = pairs[1], high = pairs[2];
        const uint32_t all[] = {low.x, low.y, middle.x, middle.y, high.x, high.y};
        const auto word = [&](int w) { return past & 4 ? all[w + 1] : all[w]; };
        piece p;
#pragma unroll
        for (int w = 0; w < 4; w++)
            p.word[w] =
                Type == SOFTDOT_F32 ? word(w) : __funnelshift_r(word(w), word(w + 1), 8 * past);
        return p;
    }
};

} // namespace sd

#endif
