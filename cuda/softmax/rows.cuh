/* Softmax over contiguous lines, which wait in registers between their sum and their output.
 *
 * A row belongs to part of a warp, to a block, to a cluster, or to as many blocks as it takes. It
 * is cut into packs that make aligned 16-byte stores. Values stay as they were loaded and exp is
 * computed twice: there is arithmetic to spare, and 16-bit rows then take half the registers.
 *
 * Ragged adds what most calls do not need, and what would slow the shortest of them: edges (the
 * elements before the first pack and after the last, one to a thread), inputs that do not share the
 * output's alignment, uneven spacing, and the split. */
#ifndef SOFTDOT_CUDA_SOFTMAX_ROWS_CUH
#define SOFTDOT_CUDA_SOFTMAX_ROWS_CUH

#include "cuda/softmax/math.cuh"

namespace sd {

template <class Op, int Registers, bool Ragged>
struct row_part {
    static constexpr int width = 16 / bytes_of<Op::out>;
    using input = pack<Op::in, width>;
    using single = pack<Op::in, 1>;
    static constexpr int packs = Registers / input::words;
    static constexpr int inputs = Op::views - 1, edges = Ragged ? 2 : 0;

    input body[inputs][packs];
    single edge[inputs][2];

    /* Pack i is number first + i * lanes from at[view], and exists if that is in [0, end). */
    char *at[SD_SOFTMAX_VIEWS];
    int first, end, lanes;
    /* The edges grow outwards, from just before at[view] and from element `tail`. */
    int64_t tail;
    int lane;
    bool has_edge[2];

    SD_DEVICE bool exists(int i) const {
        return static_cast<unsigned>(first + i * lanes) < static_cast<unsigned>(end);
    }

    SD_DEVICE int64_t edge_index(int e) const { return e == 0 ? -1 - lane : tail + lane; }

    SD_DEVICE row_part(const sd_plain_rows_args &a, int64_t row, int segment, int own_lane)
        : first(own_lane), lanes(a.plan.lanes), lane(own_lane) {
        const int begin = segment * a.plan.span;
        end = row < a.p.lines.count ? ::max(min(a.plan.span, a.p.length / width - begin), 0) : 0;
#pragma unroll
        for (int v = 0; v < Op::views; v++)
            at[v] = a.p.data[v] + row * a.stride[v] + begin * width * Op::bytes(v);
    }

    /* `length` is the row's, in as narrow a type as holds it. */
    template <class Index>
    SD_DEVICE row_part(const sd_softmax_args &a, int64_t row, int segment, int own_lane,
                       Index length, int skew_mask)
        : first(own_lane), lanes(a.plan.lanes), lane(own_lane) {
        const bool live = row < a.p.lines.count;
        const auto span = static_cast<Index>(a.plan.span);
        const line_pointers<Op::views> line(a, live ? row : 0);
        const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(line.at[SD_OUT]));
        const Index head = min(static_cast<Index>(-address % 16 / bytes_of<Op::out>), length);
        const Index whole = static_cast<std::make_unsigned_t<Index>>(length - head) / width;
        /* Leaving the first lanes idle puts every warp's accesses on cache-line boundaries. */
        const int skew = static_cast<int>((address + 15) / 16) & skew_mask;
        const Index begin = segment == 0 ? 0 : segment * span - skew;
        first -= segment == 0 ? skew : 0;
        end = live ? static_cast<int>(::max(min(whole - begin, span + first - lane), Index{0})) : 0;
        tail = whole * width;
        has_edge[0] = live && segment == 0 && lane < head;
        has_edge[1] = live && segment == 0 && head + whole * width + lane < length;
#pragma unroll
        for (int v = 0; v < Op::views; v++)
            at[v] = line.at[v] + (head + begin * width) * Op::bytes(v);
    }

    /* Calls `visit` with an input's number, a pack's, and its address. One block of code serves all
     * inputs, so that nothing waits between their loads. */
    template <class Visit>
    SD_DEVICE void each_pack(Visit visit) {
#pragma unroll
        for (int n = 0; n < inputs * packs; n++) {
            const int v = n % inputs, i = n / inputs;
            visit(v, i, at[SD_IN + v] + (first + i * lanes) * input::bytes);
        }
    }

    SD_DEVICE void load_in_pieces() {
        using pieces = pack_in_pieces<input>;
        pieces loose[inputs][packs];
        each_pack([&](int v, int i, const char *from) {
            loose[v][i].fill(input::filled(!Op::backward));
            if (exists(i))
                loose[v][i].load(from, pieces::offset_of(at[SD_IN + v]));
        });
        each_pack([&](int v, int i, const char *) {
            body[v][i] = loose[v][i].joined(pieces::offset_of(at[SD_IN + v]));
        });
    }

    SD_DEVICE void load() {
#pragma unroll
        for (int n = 0; n < inputs * edges; n++) {
            const int v = n % inputs, e = n / inputs;
            edge[v][e] = single::filled(!Op::backward);
            if (has_edge[e])
                edge[v][e].load(at[SD_IN + v] + edge_index(e) * single::bytes);
        }
        const auto load_each = [&](auto load) {
            each_pack([&](int v, int i, const char *from) {
                body[v][i] = input::filled(!Op::backward);
                if (exists(i))
                    load(body[v][i], from);
            });
        };
        const auto addresses =
            reinterpret_cast<uintptr_t>(at[SD_IN]) | reinterpret_cast<uintptr_t>(at[inputs]);
        if (!Ragged || __builtin_expect(addresses % input::bytes == 0, 1))
            load_each([](input &to, const char *from) { to.load(from); });
        else if (Op::in == SOFTDOT_F32 || addresses % 4 == 0)
            load_each([](input &to, const char *from) { to.load_words(from); });
        else
            load_in_pieces();
    }

    SD_DEVICE float max() const {
        input larger = body[0][0];
#pragma unroll
        for (int i = 1; i < packs; i++)
            larger.keep_larger(body[0][i]);
        float max = larger[0];
#pragma unroll
        for (int j = 1; j < width; j++)
            max = fmaxf(max, larger[j]);
        return Ragged ? fmaxf(max, fmaxf(edge[0][0][0], edge[0][1][0])) : max;
    }

    template <bool Log>
    SD_DEVICE float sum(const sd_softmax_factors &f, float shift) const {
        return tree_sum<packs * width + edges>([&](int n) {
            const int i = n / width, j = n % width;
            return i < packs
                       ? Op::template term<Log>(f, body[0][i][j], body[inputs - 1][i][j], shift)
                       : Op::template term<Log>(f, edge[0][j][0], edge[inputs - 1][j][0], shift);
        });
    }

    template <bool Log>
    SD_DEVICE void store(const sd_softmax_factors &f, partial whole, uint32_t zero) {
        const finish line = Op::template finish_of<Log>(f, whole);
#pragma unroll
        for (int i = 0; i < packs; i++) {
            if (!exists(i))
                continue;
#pragma unroll
            for (int v = 0; v < inputs; v++)
                body[v][i].template forget<inputs * Registers >= 32>(zero);
            float value[width];
#pragma unroll
            for (int j = 0; j < width; j++)
                value[j] = Op::template result<Log>(f, body[0][i][j], body[inputs - 1][i][j], line);
            pack<Op::out, width>::of(value).store(at[SD_OUT] + (first + i * lanes) * 16);
        }
#pragma unroll
        for (int e = 0; e < edges; e++)
            if (has_edge[e])
                pack<Op::out, 1>::of(
                    {Op::template result<Log>(f, edge[0][e][0], edge[inputs - 1][e][0], line)})
                    .store(at[SD_OUT] + edge_index(e) * bytes_of<Op::out>);
    }
};

/* From each warp's partial to the block's, and then to that of a cluster of `blocks`. */
template <bool Backward>
SD_DEVICE partial exchange(const sd_softmax_factors &f, mailbox &mail, partial own, bool clustered,
                           int rank, int blocks) {
    __shared__ partial of_warps[SD_WARP], of_blocks[16];
    if (threadIdx.x % SD_WARP == 0)
        of_warps[threadIdx.x / SD_WARP] = own;
    __syncthreads();
    const int warps = static_cast<int>(blockDim.x / SD_WARP);
    if (!clustered)
        return merge_few<Backward>(f, of_warps, warps);

    mailbox::wait_for_peers();
    if (threadIdx.x < SD_WARP) {
        own = merge_few<Backward>(f, of_warps, warps);
        if (static_cast<int>(threadIdx.x) < blocks)
            mail.send(&of_blocks[rank], static_cast<int>(threadIdx.x), own);
    }
    mail.wait_for_all();
    return merge_few<Backward>(f, of_blocks, blocks);
}

/* A thread's place. */
template <class Args>
struct row_thread {
    const Args &a;
    sd_cuda_scope scope;
    int64_t row;
    int segment = 0, lane = static_cast<int>(threadIdx.x);

    SD_DEVICE row_thread(const Args &args, sd_cuda_scope own, unsigned block)
        : a(args), scope(own), row(block) {
        if (scope == SD_SCOPE_CLUSTER) {
            if (threadIdx.x == 0)
                mail().expect(static_cast<int>(a.plan.segments));
            mailbox::open_all();
        }
        if (scope == SD_SCOPE_WARP) {
            row = row * a.plan.lines + (lane >> a.per_thread.shift);
            lane &= a.plan.lanes - 1;
        } else if (scope != SD_SCOPE_BLOCK) {
            row = divide(a.per_block, block);
            segment = static_cast<int>(block - static_cast<unsigned>(row) * a.per_block.divisor);
        }
    }

    static SD_DEVICE mailbox &mail() {
        __shared__ mailbox box;
        return box;
    }

    /* The partial of the whole row, or in a split of the segment. */
    template <class Op, int Registers, bool Ragged>
    SD_DEVICE partial measure(const row_part<Op, Registers, Ragged> &part) const {
        const bool whole_warp = scope != SD_SCOPE_WARP || a.plan.lanes == SD_WARP;
        partial own = {0, 0};
        if constexpr (!Op::backward) {
            const float max = part.max();
            own.x = whole_warp ? warp_max(max) : group_max(max, a.plan.lanes);
        }
        with_constant(Op::backward && a.p.log, [&](auto log) {
            own.y = part.template sum<decltype(log)::value>(a.factors, shift_of(a.factors, own.x));
        });
        own.y = whole_warp ? warp_sum(own.y) : group_sum(own.y, a.plan.lanes);
        return scope == SD_SCOPE_WARP
                   ? own
                   : exchange<Op::backward>(a.factors, mail(), own, scope == SD_SCOPE_CLUSTER,
                                            segment, static_cast<int>(a.plan.segments));
    }

    template <class Part>
    SD_DEVICE void store(Part &part, partial whole) const {
        with_constant(a.p.log, [&](auto log) {
            part.template store<decltype(log)::value>(a.factors, whole, a.zero);
        });
    }
};

} // namespace sd

#endif
