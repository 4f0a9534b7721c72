/* The vector twin of backends/softmax/logits.h: a thread's elements of a line, as floats that have
 * been through the logits step. The types matter only on the way in and out, and are settled there.
 */
#ifndef SOFTDOT_CUDA_SOFTMAX_LOGITS_CUH
#define SOFTDOT_CUDA_SOFTMAX_LOGITS_CUH

#include "cuda/softmax/records.cuh"
#include "cuda/types.cuh"

namespace sd {

/* How a line is summed. Each is a kernel of its own; all else is a branch. `loss` is `forward` with
 * the finishes that write a gradient, for which a thread with many values has no registers. */
enum class mode { forward, loss, reproducible, backward };

/* The types that the main views may have. A choice between two widths costs registers too. */
enum class main_types { any, halves, floats };

/* Bits `first` to `end` of the lowest `count`. */
SD_DEVICE uint32_t bits_between(int first, int end, int count) {
    return __funnelshift_lc(~0U, 0, min(max(end, 0), count)) &
           ~__funnelshift_lc(~0U, 0, max(first, 0));
}

/* `Packs` runs of `Width` neighbours, which start at origin, origin + stride, ... of a line. Sets
 * of them have a bit for each element. With Aligned, a pack exists whole or not at all, and one
 * access takes it from each main view. */
template <mode Mode, int Width, int Packs, bool Aligned,
          main_types Inputs = Width == 8 && Aligned ? main_types::halves : main_types::any>
struct logit_share {
    static constexpr bool backward = Mode == mode::backward, staged = !Aligned;
    static constexpr int count = Width * Packs, inputs = 1 + backward,
                         together = Aligned ? Width : 1;

    option_line line;
    int origin, stride;
    uint32_t present, kept;
    uint32_t raw[inputs][count];
    float value[inputs][count];

    SD_DEVICE logit_share(const option_line &own, int first, int apart, uint32_t existing)
        : line(own), origin(first), stride(apart), present(existing), kept(existing) {}

    SD_DEVICE bool exists(int n) const { return any<1>(present, n); }
    SD_DEVICE float x(int n) const { return value[0][n]; }
    SD_DEVICE float dy(int n) const { return value[inputs - 1][n]; }

    /* For a share that has no elements, in place of the next two steps. */
    SD_DEVICE void blank() {
#pragma unroll
        for (int n = 0; n < inputs * count; n++)
            value[n / count][n % count] = backward ? 0 : -INFINITY;
    }

    /* Starts the loads, from the segment's start in each view. Going forward, the packs that the
     * causal mask hides are never read. */
    SD_DEVICE void fetch(char *const *start) {
        if (line.o->causal)
            keep(line.record.kept[0] - origin, line.record.kept[1] - origin);
        with_main_type<Inputs>(line.p->in_type, [&](auto type) {
            using input = pack<decltype(type)::value, together>;
#pragma unroll
            for (int v = 0; v < inputs; v++)
                each_access<together>(
                    staged ? start[SD_IN + v] : global(start[SD_IN + v]),
                    main_step(SD_IN + v, type), [&](int n, const char *from) {
                        input own = input::filled(!backward);
                        if (any<together>(backward || !Aligned ? present : kept, n))
                            own.load(from);
                        memcpy(&raw[v][n], &own, sizeof own);
                    });
        });
    }

    /* Leaves the values of the logits, or y and dy. */
    SD_DEVICE void arrive() {
        if constexpr (Aligned)
            origin = opaque(origin), present = opaque(present);
        if (sd_has(line.o, SD_MASK))
            read_mask();
        with_main_type<Inputs>(line.p->in_type, [&](auto type) {
#pragma unroll
            for (int n = 0; n < inputs * count; n++) {
                pack<decltype(type)::value, together> own;
                memcpy(&own, &raw[n / count][n % count / together * together], sizeof own);
                value[n / count][n % count] = own[n % count % together];
            }
        });
        if (backward)
            return;
        if (line.o->cap != 0)
            cap();
        const float early = line.record.f.early;
        if (sd_has(line.o, SD_BIAS))
            read(SD_BIAS, [&](float &own, float bias) { own = fmaf(own, early, bias); });
        else if (early != 1)
            each([&](float &own) { own *= early; });
        hide(-INFINITY);
    }

    /* Going backward only an empty line matters, and the elements that do not exist are not -inf.
     */
    SD_DEVICE float max() const {
        float max = -INFINITY;
        if (backward && !line.o->zero_empty)
            return 0;
#pragma unroll
        for (int n = 0; n < count; n++)
            max = !backward || exists(n) ? max_or_nan(max, x(n)) : max;
        return max;
    }

    template <class Visit>
    SD_DEVICE void each(Visit visit) {
#pragma unroll
        for (float &own : value[0])
            visit(own);
    }

    /* Takes a gradient back through the logits step. */
    SD_DEVICE void unwind() {
        if (line.o->cap != 0)
            read(SD_X, [gain = line.record.f.cap_gain](float &own, float x) {
                const float e = fast_exp2(fabsf(x) * gain), r = fast_reciprocal(1 + e);
                own *= 4 * e * r * r;
            });
        hide(0);
    }

    /* With `nans`, the values are all NaN, and are written as the positive quiet one. */
    SD_DEVICE void write(char *start, bool nans) const {
        const auto write_as = [&](auto type) {
            constexpr softdot_dtype Type = decltype(type)::value;
            constexpr uint32_t nan = Type == SOFTDOT_F32   ? SD_F32_NAN
                                     : Type == SOFTDOT_F16 ? 0x7E007E00
                                                           : 0x7FC07FC0;
            using output = pack<Type, together>;
            const auto write_each = [&](auto make) {
                each_access<together>(start, main_step(SD_OUT, type), [&](int n, char *to) {
                    const output own = make(n);
                    if (exists(n))
                        own.store(to);
                });
            };
            if (__builtin_expect(nans, 0))
                write_each([](int) { return output::repeating(nan); });
            else
                write_each([&](int n) {
                    float own[together];
                    memcpy(own, &value[0][n], sizeof own);
                    return output::of(own);
                });
        };
        with_main_type<together == 8   ? main_types::halves
                       : together == 4 ? main_types::floats
                                       : main_types::any>(line.p->out_type, write_as);
    }

  private:
    template <int Count>
    static SD_DEVICE bool any(uint32_t set, int n) {
        return set & ((1U << Count) - 1) << n;
    }

    SD_DEVICE void keep(int first, int end) {
        uint32_t within = 0;
#pragma unroll
        for (int i = 0; i < Packs; i++)
            within |= bits_between(first - i * stride, end - i * stride, Width) << i * Width;
        kept &= within;
    }

    template <main_types Types, class Body>
    static SD_DEVICE void with_main_type(softdot_dtype type, Body body) {
        if constexpr (Types == main_types::any)
            with_float_type(type, body);
        else if constexpr (Types == main_types::floats)
            body(type_constant<SOFTDOT_F32>{});
        else if (type == SOFTDOT_F16)
            body(type_constant<SOFTDOT_F16>{});
        else
            body(type_constant<SOFTDOT_BF16>{});
    }

    template <class Type>
    SD_DEVICE int64_t main_step(int view, Type) const {
        return Width > 1 ? bytes_of<Type::value> : line.p->step[view];
    }

    /* Calls visit(n, address) for every Count-th element of a view. */
    template <int Count, class Pointer, class Visit>
    SD_DEVICE void each_access(Pointer start, int64_t step, Visit visit) const {
        start += origin * step;
#pragma unroll
        for (int i = 0; i < Packs; i++, start += stride * step) {
            Pointer at = start;
#pragma unroll
            for (int j = 0; j < Width; j += Count, at += Count * step)
                visit(i * Width + j, at);
        }
    }

    /* Calls body(count, step): with as many elements as one access takes and a constant step, if
     * the view lies as the main ones do. */
    template <int Bytes, class Body>
    SD_DEVICE void with_access(const char *start, int64_t step, Body body) const {
        constexpr int most = together * Bytes > 16 ? 16 / Bytes : together;
        step = line.usual ? Bytes : step;
        if (Width > 1 && step == Bytes &&
            reinterpret_cast<uintptr_t>(start + origin * Bytes) % (most * Bytes) == 0)
            body(std::integral_constant<int, most>{}, Bytes);
        else
            body(std::integral_constant<int, 1>{}, step);
    }

    /* Calls use(value, the view's element), with 0 for an element that is not read. */
    template <class Use>
    SD_DEVICE void read(int view, Use use) {
        const char *start = global(line.record.start[view]);
        with_float_type(line.o->view[view].type, [&](auto type) {
            constexpr softdot_dtype Type = decltype(type)::value;
            with_access<bytes_of<Type>>(
                start, line.o->view[view].step, [&](auto most, int64_t step) {
                    constexpr int Count = decltype(most)::value;
                    each_access<Count>(start, step, [&](int n, const char *from) {
                        pack<Type, Count> own = {};
                        if (any<together>(Aligned ? kept : present, n / together * together))
                            own.load(from);
#pragma unroll
                        for (int j = 0; j < Count; j++)
                            use(value[0][n + j], own[j]);
                    });
                });
        });
    }

    SD_DEVICE void read_mask() {
        const char *start = global(line.record.start[SD_MASK]);
        uint32_t unmasked = 0;
        with_access<1>(start, line.o->view[SD_MASK].step, [&](auto most, int64_t step) {
            constexpr int Count = decltype(most)::value;
            each_access<Count>(start, step, [&](int n, const char *from) {
                if constexpr (Count == 1) {
                    const uint32_t byte = exists(n / together * together) ? uint8_t(*from) : 0;
                    unmasked += opaque(min(byte, 1U)) << n;
                } else {
                    pack<SOFTDOT_F32, Count / 4> bytes = {};
                    if (exists(n))
                        bytes.load(from);
                        /* The top bit of each byte that is not zero, gathered by a product. */
#pragma unroll
                    for (int w = 0; w < Count / 4; w++)
                        unmasked |= ((((bytes.word[w] & 0x7F7F7F7F) + 0x7F7F7F7F) | bytes.word[w]) &
                                     0x80808080) *
                                        0x204081 >>
                                    28 << (n + 4 * w);
                }
            });
        });
        kept &= unmasked;
    }

    /* Two approximate instructions leave an error of 6 * 2^-24 in tanh, however small that is.
     * Beside a 16-bit x, under a cap of the usual size, that does not show. */
    SD_DEVICE void cap() {
        const float gain = line.record.f.cap_gain;
        if (Mode == mode::reproducible || line.p->in_type == SOFTDOT_F32 ||
            (!line.usual && line.o->cap > SD_LARGEST_FAST_CAP))
            each([&](float &x) { x = sd_capped(x, gain); });
        else
            each([&](float &x) {
                const float half = fast_reciprocal(1 + fast_exp2(x * gain));
                x = x == -INFINITY ? x : fmaf(2, half, -1);
            });
    }

    SD_DEVICE void hide(float fill) {
        if (sd_has(line.o, SD_MASK) || line.o->causal)
#pragma unroll
            for (int n = 0; n < count; n++)
                value[0][n] = any<1>(kept, n) ? value[0][n] : fill;
    }
};

} // namespace sd

#endif
