/* A few neighbouring F32, F16 or BF16 elements, kept in registers as they are in memory. */
#ifndef SOFTDOT_CUDA_PACK_CUH
#define SOFTDOT_CUDA_PACK_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backends/formats.h"
#include "cuda/ptx.cuh"

namespace sd {

template <class To, class From>
SD_DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

template <softdot_dtype Type>
constexpr int bytes_of = Type == SOFTDOT_F32 ? 4 : 2;

/* Two values as one word of a 16-bit type, rounded to nearest even. */
template <softdot_dtype Type>
SD_DEVICE uint32_t narrow_pair(float low, float high) {
    if constexpr (Type == SOFTDOT_F16)
        return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    else
        return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <softdot_dtype Type, int Count>
struct pack {
    static constexpr int bytes = Count * bytes_of<Type>, words = (bytes + 3) / 4;
    uint32_t word[words];

    SD_DEVICE float operator[](int i) const {
        if constexpr (Type == SOFTDOT_F32)
            return __uint_as_float(word[i]);
        else if constexpr (Type == SOFTDOT_BF16)
            return __uint_as_float(i % 2 ? word[i / 2] & 0xFFFF0000 : word[i / 2] << 16);
        else
            return i % 2 ? __high2float(bit_cast<__half2>(word[i / 2]))
                         : __low2float(bit_cast<__half2>(word[i / 2]));
    }

    static SD_DEVICE pack of(const float (&value)[Count]) {
        pack p;
#pragma unroll
        for (int w = 0; w < words; w++)
            if constexpr (Type == SOFTDOT_F32)
                p.word[w] = __float_as_uint(value[w]);
            else
                p.word[w] = narrow_pair<Type>(value[2 * w % Count], value[(2 * w + 1) % Count]);
        return p;
    }

    /* Every element is -inf, or 0. */
    static SD_DEVICE pack filled(bool minus_infinity) {
        constexpr uint32_t bits = Type == SOFTDOT_F32   ? 0xFF800000
                                  : Type == SOFTDOT_F16 ? 0xFC00FC00
                                                        : 0xFF80FF80;
        pack p;
#pragma unroll
        for (int w = 0; w < words; w++)
            p.word[w] = minus_infinity ? bits : 0;
        return p;
    }

    /* The larger of each two elements; a NaN loses. */
    SD_DEVICE void keep_larger(const pack &other) {
#pragma unroll
        for (int w = 0; w < words; w++)
            if constexpr (Type == SOFTDOT_F32)
                word[w] = __float_as_uint(fmaxf((*this)[w], other[w]));
            else if constexpr (Type == SOFTDOT_F16)
                word[w] = bit_cast<uint32_t>(
                    __hmax2(bit_cast<__half2>(word[w]), bit_cast<__half2>(other.word[w])));
            else
                word[w] = bit_cast<uint32_t>(__hmax2(bit_cast<__nv_bfloat162>(word[w]),
                                                     bit_cast<__nv_bfloat162>(other.word[w])));
    }

    /* One access, to an address that is a multiple of `bytes`. */
    SD_DEVICE void load(const char *from) {
        if constexpr (bytes == 2)
            word[0] = *reinterpret_cast<const uint16_t *>(from);
        else if constexpr (bytes == 4)
            word[0] = *reinterpret_cast<const uint32_t *>(from);
        else if constexpr (bytes == 8)
            *this = bit_cast<pack>(*reinterpret_cast<const uint2 *>(from));
        else
            *this = bit_cast<pack>(*reinterpret_cast<const uint4 *>(from));
    }

    SD_DEVICE void store(char *to) const {
        if constexpr (bytes == 2)
            *reinterpret_cast<uint16_t *>(to) = static_cast<uint16_t>(word[0]);
        else if constexpr (bytes == 4)
            *reinterpret_cast<uint32_t *>(to) = word[0];
        else if constexpr (bytes == 8)
            *reinterpret_cast<uint2 *>(to) = make_uint2(word[0], word[1]);
        else
            *reinterpret_cast<uint4 *>(to) = make_uint4(word[0], word[1], word[2], word[3]);
    }

    /* From a multiple of 4. */
    SD_DEVICE void load_words(const char *from) {
#pragma unroll
        for (int w = 0; w < words; w++)
            word[w] = reinterpret_cast<const uint32_t *>(from)[w];
    }

    /* From a multiple of 2, touching no byte outside the pack: the words that lie wholly inside,
     * and a half at each end. */
    SD_DEVICE void load_halves(const char *from) {
        const uint32_t offset = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from)) & 2;
        uint32_t part[words + 1];
        part[0] = *reinterpret_cast<const uint16_t *>(from);
#pragma unroll
        for (int w = 1; w < words; w++)
            part[w] = *reinterpret_cast<const uint32_t *>(from + 4 * w - offset);
        part[words] = *reinterpret_cast<const uint16_t *>(from + (offset ? bytes - 2 : 2));
        word[0] = __byte_perm(part[0], offset ? part[1] : part[words], 0x5410);
#pragma unroll
        for (int w = 1; w < words; w++)
            word[w] = __funnelshift_r(part[w], part[w + 1], 8 * offset);
    }

    /* Hides the words' origin from the compiler, which would otherwise keep every value that it
     * once derived from them in a register of its own. */
    SD_DEVICE void forget() {
#pragma unroll
        for (int w = 0; w < words; w++)
            asm volatile("" : "+r"(word[w]));
    }
};

} // namespace sd

#endif
