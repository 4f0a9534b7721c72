/* A thread's elements of a line as floats, with the bias and masks that lie over them. The types
 * matter only on the way in and out, and are settled there. */
#ifndef SOFTDOT_CUDA_SOFTMAX_SHARE_CUH
#define SOFTDOT_CUDA_SOFTMAX_SHARE_CUH

#include "cuda/softmax/math.cuh"
#include "cuda/types.cuh"

namespace sd {

/* Where a line starts in each view. */
struct line_start {
    char *at[SD_SOFTMAX_VIEWS];
    const char *bias, *mask;
    int64_t kept;

    SD_DEVICE line_start(const sd_extras_args &a, int64_t line)
        : at{a.p.data[SD_OUT], a.p.data[SD_IN], a.p.data[SD_GRAD]}, bias(a.e.data[SD_BIAS]),
          mask(a.e.data[SD_MASK]), kept(a.e.first_kept) {
        if (__builtin_expect(a.few_lines, 1))
            locate(a, static_cast<uint32_t>(line),
                   [&](int d, uint32_t n) { return divide(a.extent[d], n); });
        else
            locate(a, line, [&](int d, int64_t n) { return n / a.p.lines.extent[d]; });
    }

  private:
    template <class Index, class Divide>
    SD_DEVICE void locate(const sd_extras_args &a, Index line, Divide divide) {
#pragma unroll 1
        for (int d = a.p.lines.rank - 1; d > 0; d--) {
            const Index rest = divide(d, line);
            move(a, d, line - rest * static_cast<Index>(a.p.lines.extent[d]));
            line = rest;
        }
        move(a, 0, line);
    }

    template <class Index>
    SD_DEVICE void move(const sd_extras_args &a, int d, Index index) {
#pragma unroll
        for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
            at[v] += index * a.p.lines.stride[d][v];
        if (!a.overlaid)
            return;
        bias += index * a.e.lines.stride[d][SD_BIAS];
        mask += index * a.e.lines.stride[d][SD_MASK];
        kept += index * a.e.lines.stride[d][SD_KEPT];
    }
};

/* `Count` elements in packs of `Width`, which start at first, first + stride, ... below `end`.
 * Wider packs than 1 are contiguous, and aligned in all but the bias and mask. */
template <bool Backward, int Width, int Count>
struct line_share {
    static constexpr int packs = Count / Width, inputs = 1 + Backward;

    const sd_extras_args &a;
    const line_start &start;
    int64_t first;
    int stride, left, kept; /* the last two count from `first` */
    uint32_t unmasked;      /* bit_of(n) for element n */
    uint32_t raw[inputs][Count];
    float value[inputs][Count];

    SD_DEVICE line_share(const sd_extras_args &args, const line_start &line, int64_t own_first,
                         int own_stride, int64_t end)
        : a(args), start(line), first(own_first), stride(own_stride),
          left(within_reach(end - first)),
          kept(a.e.causal ? within_reach(start.kept - first) : INT32_MAX) {}

    /* Starts the loads. Going forward, packs that the causal mask hides are never read. */
    SD_DEVICE void fetch() {
        with_type(a.p.in_type, [&](auto type) {
            using input = pack<decltype(type)::value, Width>;
#pragma unroll
            for (int v = 0; v < inputs; v++)
                each_pack(start.at[SD_IN + v],
                          Width > 1 ? bytes_of<decltype(type)::value> : a.p.step[SD_IN + v],
                          [&](int i, const char *from) {
                              input own = input::filled(!Backward);
                              if (i * stride < (Backward ? left : min(left, kept)))
                                  own.load(from);
                              memcpy(&raw[v][i * Width], &own, sizeof own);
                          });
        });
    }

    /* Leaves logits in `value`, or y and dy. */
    SD_DEVICE void arrive() {
        if (a.e.data[SD_MASK])
            read_mask();
        with_type(a.p.in_type, [&](auto type) {
#pragma unroll
            for (int n = 0; n < inputs * Count; n++) {
                pack<decltype(type)::value, Width> own;
                memcpy(&own, &raw[n / Count][n % Count / Width * Width], sizeof own);
                value[n / Count][n % Count] = own[n % Width];
            }
        });
        if constexpr (!Backward) {
            if (a.e.data[SD_BIAS])
                with_float_type(a.e.bias_type,
                                [&](auto type) { add_bias<decltype(type)::value>(); });
            hide(-INFINITY);
        }
    }

    /* Of the elements that exist. */
    SD_DEVICE float largest() const {
        float max = -INFINITY;
#pragma unroll
        for (int n = 0; n < Count; n++)
            max = n / Width * stride < left ? max_or_nan(max, value[0][n]) : max;
        return max;
    }

    /* Replaces the masked ones of value[0]. */
    SD_DEVICE void hide(float fill) {
        if (a.e.data[SD_MASK])
#pragma unroll
            for (int n = 0; n < Count; n++)
                value[0][n] = unmasked & bit_of(n) ? value[0][n] : fill;
        if (a.e.causal)
#pragma unroll
            for (int n = 0; n < Count; n++)
                value[0][n] = n % Width < kept - n / Width * stride ? value[0][n] : fill;
    }

    /* Stores value[0]. With `quiet`, all are NaN, and are written again as the positive quiet one.
     */
    SD_DEVICE void store(bool quiet) const {
        const auto write = [&](auto type) {
            constexpr softdot_dtype Type = decltype(type)::value;
            constexpr uint32_t nan = Type == SOFTDOT_F32   ? SD_F32_NAN
                                     : Type == SOFTDOT_F16 ? 0x7E007E00
                                                           : 0x7FC07FC0;
            each_pack(start.at[SD_OUT], Width > 1 ? bytes_of<Type> : a.p.step[SD_OUT],
                      [&](int i, char *to) {
                          float own[Width];
                          memcpy(own, &value[0][i * Width], sizeof own);
                          auto out = pack<Type, Width>::of(own);
                          if (i * stride < left)
                              out.store(to);
                      });
            if (__builtin_expect(quiet, 0))
                each_pack(start.at[SD_OUT], Width > 1 ? bytes_of<Type> : a.p.step[SD_OUT],
                          [&](int i, char *to) {
                              pack<Type, Width> out;
#pragma unroll
                              for (uint32_t &word : out.word)
                                  word = nan;
                              if (i * stride < left)
                                  out.store(to);
                          });
        };
        if constexpr (Width == 4)
            write(type_constant<SOFTDOT_F32>{});
        else
            with_type(a.p.out_type, write);
    }

  private:
    static SD_DEVICE int within_reach(int64_t count) {
        return static_cast<int>(sd_max(sd_min(count, 1 << 30), 0));
    }

    static constexpr SD_DEVICE uint32_t bit_of(int n) {
        return 0x80U << n % 4 * 8 >> n / 4;
    }

    /* Packs of 8 exist in the 16-bit types only. */
    template <class Body>
    static SD_DEVICE void with_type(softdot_dtype type, Body body) {
        if constexpr (Width < 8)
            with_float_type(type, body);
        else if (type == SOFTDOT_F16)
            body(type_constant<SOFTDOT_F16>{});
        else
            body(type_constant<SOFTDOT_BF16>{});
    }

    template <class Pointer, class Visit>
    SD_DEVICE void each_pack(Pointer line, int64_t step, Visit visit) const {
        line += first * step;
#pragma unroll
        for (int i = 0; i < packs; i++, line += stride * step)
            visit(i, line);
    }

    /* Whether one access takes a pack of this view, or 16 bytes of it. */
    SD_DEVICE bool comes_whole(const char *line, int64_t step, int bytes) const {
        return Width > 1 && step == bytes &&
               reinterpret_cast<uintptr_t>(line + first * bytes) % min(Width * bytes, 16) == 0;
    }

    SD_DEVICE void read_mask() {
        const int64_t step = a.e.step[SD_MASK];
        unmasked = 0;
        if constexpr (Width > 1)
            if (comes_whole(start.mask, step, 1)) {
                each_pack(start.mask, 1, [&](int i, const char *from) {
                    pack<SOFTDOT_F32, Width / 4> bytes = {};
                    if (i * stride < left)
                        bytes.load(from);
#pragma unroll
                    for (int w = 0; w < Width / 4; w++)
                        unmasked |= ((((bytes.word[w] & 0x7F7F7F7F) + 0x7F7F7F7F) | bytes.word[w]) &
                                     0x80808080) >>
                                    (i * Width / 4 + w);
                });
                return;
            }
        each_pack(start.mask, step, [&](int i, const char *from) {
#pragma unroll
            for (int j = 0; j < Width; j++, from += step) {
                const char byte = i * stride < left ? *from : 0;
                unmasked |= byte ? bit_of(i * Width + j) : 0;
            }
        });
    }

    template <softdot_dtype Type>
    SD_DEVICE void add_bias() {
        const auto add = [&](auto together, int64_t step) {
            constexpr int count = decltype(together)::value;
            using part = pack<Type, count>;
            each_pack(start.bias, step, [&](int i, const char *from) {
#pragma unroll
                for (int j = 0; j < Width; j += count, from += count * step) {
                    part own = {};
                    if (i * stride < min(left, kept))
                        own.load(from);
#pragma unroll
                    for (int n = 0; n < count; n++)
                        value[0][i * Width + j + n] =
                            fmaf(value[0][i * Width + j + n], a.bias_scale, own[n]);
                }
            });
        };
        if (comes_whole(start.bias, a.e.step[SD_BIAS], bytes_of<Type>))
            add(std::integral_constant<int, (Width * bytes_of<Type> > 16 ? 4 : Width)>{},
                bytes_of<Type>);
        else
            add(std::integral_constant<int, 1>{}, a.e.step[SD_BIAS]);
    }
};

} // namespace sd

#endif
