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
constexpr int bytes_of = sd_unit_bytes(Type);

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

    static SD_DEVICE pack repeating(uint32_t bits) {
        pack p;
#pragma unroll
        for (uint32_t &own : p.word)
            own = bits;
        return p;
    }

    /* Every element is -inf, or 0. */
    static SD_DEVICE pack filled(bool minus_infinity) {
        constexpr uint32_t bits = Type == SOFTDOT_F32   ? 0xFF800000
                                  : Type == SOFTDOT_F16 ? 0xFC00FC00
                                                        : 0xFF80FF80;
        return repeating(minus_infinity ? bits : 0);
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

    /* One access, to an address that is a multiple of `bytes`; or two of 16 bytes. */
    SD_DEVICE void load(const char *from) {
        if constexpr (bytes == 32) {
            const uint4 both[] = {*reinterpret_cast<const uint4 *>(from),
                                  *reinterpret_cast<const uint4 *>(from + 16)};
            memcpy(word, both, sizeof word);
        } else if constexpr (bytes == 2)
            word[0] = *reinterpret_cast<const uint16_t *>(from);
        else if constexpr (bytes == 4)
            word[0] = *reinterpret_cast<const uint32_t *>(from);
        else if constexpr (bytes == 8)
            *this = bit_cast<pack>(*reinterpret_cast<const uint2 *>(from));
        else
            *this = bit_cast<pack>(*reinterpret_cast<const uint4 *>(from));
    }

    /* From global memory. L2 also fetches the 256 bytes around, for the neighbouring blocks. */
    SD_DEVICE void load_ahead(const char *from) {
        if constexpr (bytes == 16)
            asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                         : "l"(from));
        else if constexpr (bytes == 8)
            asm volatile("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];"
                         : "=r"(word[0]), "=r"(word[1])
                         : "l"(from));
        else
            load(from);
    }

    SD_DEVICE void store(char *to) const {
        if constexpr (bytes == 2) {
            *reinterpret_cast<uint16_t *>(to) = static_cast<uint16_t>(word[0]);
        } else if constexpr (bytes == 4) {
            *reinterpret_cast<uint32_t *>(to) = word[0];
        } else if constexpr (bytes == 8) {
            *reinterpret_cast<uint2 *>(to) = make_uint2(word[0], word[1]);
        } else {
#pragma unroll
            for (int w = 0; w < words; w += 4)
                reinterpret_cast<uint4 *>(to)[w / 4] =
                    make_uint4(word[w], word[w + 1], word[w + 2], word[w + 3]);
        }
    }

    /* From a multiple of 4. */
    SD_DEVICE void load_words(const char *from) {
#pragma unroll
        for (int w = 0; w < words; w++)
            word[w] = reinterpret_cast<const uint32_t *>(from)[w];
    }

    /* Hides the words' origin from the compiler, which would otherwise keep every value that it
     * once derived from them in a register of its own. The assembler sees through that. Where its
     * doing so would spill, Firmly stops it too, with a `zero` that it cannot know. */
    template <bool Firmly>
    SD_DEVICE void forget(uint32_t zero) {
#pragma unroll
        for (int w = 0; w < words; w++)
            if constexpr (Firmly && Type != SOFTDOT_F32)
                word[w] ^= zero;
            else
                asm volatile("" : "+r"(word[w]));
    }
};

/* A pack on its way from any multiple of 2, as the words that lie wholly inside it and two halves.
 * Joining them waits for the loads, so it is a step of its own. */
template <class Pack>
struct pack_in_pieces {
    uint32_t piece[Pack::words + 1];

    static SD_DEVICE uint32_t offset_of(const char *from) {
        return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from)) & 2;
    }

    SD_DEVICE void fill(const Pack &uniform) {
#pragma unroll
        for (uint32_t &own : piece)
            own = uniform.word[0];
    }

    SD_DEVICE void load(const char *from, uint32_t offset) {
        piece[0] = *reinterpret_cast<const uint16_t *>(from);
#pragma unroll
        for (int w = 1; w < Pack::words; w++)
            piece[w] = *reinterpret_cast<const uint32_t *>(from + 4 * w - offset);
        piece[Pack::words] =
            *reinterpret_cast<const uint16_t *>(from + (offset ? Pack::bytes - 2 : 2));
    }

    SD_DEVICE Pack joined(uint32_t offset) const {
        Pack p;
        p.word[0] = __byte_perm(piece[0], offset ? piece[1] : piece[Pack::words], 0x5410);
#pragma unroll
        for (int w = 1; w < Pack::words; w++)
            p.word[w] = __funnelshift_r(piece[w], piece[w + 1], 8 * offset);
        return p;
    }
};

} // namespace sd

#endif
