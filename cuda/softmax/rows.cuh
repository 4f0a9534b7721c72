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

    static constexpr SD_DEVICE int bytes(int view) {
        return view == SD_OUT ? bytes_of<Op::out> : bytes_of<Op::in>;
    }

    SD_DEVICE bool exists(int i) const {
        return static_cast<unsigned>(first + i * lanes) < static_cast<unsigned>(end);
    }

    SD_DEVICE int64_t edge_index(int e) const { return e == 0 ? -1 - lane : tail + lane; }

    SD_DEVICE row_part(const sd_softmax_args &a, int64_t row, int segment, int own_lane)
        : first(own_lane), lanes(a.plan.lanes), lane(own_lane) {
        const bool live = row < a.p.lines.count;
        const int span = static_cast<int>(a.plan.span);
        if constexpr (!Ragged) {
            const int begin = segment * span;
            end = live ? ::max(min(span, static_cast<int>(a.p.length) / width - begin), 0) : 0;
#pragma unroll
            for (int v = 0; v < Op::views; v++)
                at[v] = a.p.data[v] + row * a.inner_stride[v] + begin * width * bytes(v);
            return;
        }
        const line_pointers<Op::views> line(a, live ? row : 0);
        const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(line.at[SD_OUT]));
        const int head = static_cast<int>(sd_min(-address % 16 / bytes_of<Op::out>, a.p.length));
        const int64_t whole = static_cast<uint64_t>(a.p.length - head) / width;
        /* Leaving the first lanes idle puts every warp's accesses on cache-line boundaries. */
        const int skew = static_cast<int>((address + 15) / 16) & a.plan.skew;
        const int64_t begin = segment == 0 ? 0 : static_cast<int64_t>(segment) * span - skew;
        first -= segment == 0 ? skew : 0;
        end = live ? static_cast<int>(sd_max(sd_min(whole - begin, span + first - lane), 0)) : 0;
        tail = whole * width;
        has_edge[0] = live && segment == 0 && lane < head;
        has_edge[1] = live && segment == 0 && head + tail + lane < a.p.length;
#pragma unroll
        for (int v = 0; v < Op::views; v++)
            at[v] = line.at[v] + (head + begin * width) * bytes(v);
    }

    /* One block of code for all inputs, so that nothing waits between their loads. */
    template <class Load>
    SD_DEVICE void load_body(Load load) {
#pragma unroll
        for (int n = 0; n < inputs * packs; n++) {
            const int v = n % inputs, i = n / inputs;
            body[v][i] = input::filled(!Op::backward);
            if (exists(i))
                load(body[v][i], at[SD_IN + v] + (first + i * lanes) * input::bytes);
        }
#pragma unroll
        for (int n = 0; n < inputs * edges; n++) {
            const int v = n % inputs, e = n / inputs;
            edge[v][e] = single::filled(!Op::backward);
            if (has_edge[e])
                edge[v][e].load(at[SD_IN + v] + edge_index(e) * single::bytes);
        }
    }

    SD_DEVICE void load() {
        const auto addresses =
            reinterpret_cast<uintptr_t>(at[SD_IN]) | reinterpret_cast<uintptr_t>(at[inputs]);
        if (!Ragged || __builtin_expect(addresses % input::bytes == 0, 1))
            load_body([](input &to, const char *from) { to.load(from); });
        else if (Op::in == SOFTDOT_F32 || addresses % 4 == 0)
            load_body([](input &to, const char *from) { to.load_words(from); });
        else
            load_body([](input &to, const char *from) { to.load_halves(from); });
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
    SD_DEVICE void store(const sd_softmax_factors &f, partial whole) {
        const finish line = Op::template finish_of<Log>(f, whole);
#pragma unroll
        for (int i = 0; i < packs; i++) {
            if (!exists(i))
                continue;
#pragma unroll
            for (int v = 0; v < inputs; v++)
                body[v][i].forget();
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

/* From each warp's partial to the block's, and then to the cluster's. */
template <bool Backward, bool Clustered>
SD_DEVICE partial exchange(const sd_softmax_args &a, mailbox &mail, partial own, int rank) {
    __shared__ partial of_warps[SD_WARP], of_blocks[16];
    if (threadIdx.x % SD_WARP == 0)
        of_warps[threadIdx.x / SD_WARP] = own;
    __syncthreads();
    const int warps = static_cast<int>(blockDim.x / SD_WARP);
    if (!Clustered || a.plan.scope != SD_SCOPE_CLUSTER)
        return merge_few<Backward>(a.factors, of_warps, warps);

    const int blocks = static_cast<int>(a.plan.segments);
    mailbox::wait_for_peers();
    if (threadIdx.x < SD_WARP) {
        own = merge_few<Backward>(a.factors, of_warps, warps);
        if (static_cast<int>(threadIdx.x) < blocks)
            mail.send(&of_blocks[rank], static_cast<int>(threadIdx.x), own);
    }
    mail.wait_for_all();
    return merge_few<Backward>(a.factors, of_blocks, blocks);
}

/* Scope is the plan's, or with Ragged is ignored. */
template <class Op, int Registers, bool Ragged, sd_cuda_scope Scope>
__global__ void __launch_bounds__(Op::max_threads(Registers))
    softmax_rows(const __grid_constant__ sd_softmax_args a) {
    __shared__ mailbox mail;
    const sd_cuda_scope scope = Ragged ? a.plan.scope : Scope;
    const sd_phase phase = Ragged ? a.phase : SD_PHASE_BOTH;
    if (scope == SD_SCOPE_CLUSTER)
        mail.open(static_cast<int>(a.plan.segments));
    if (phase == SD_PHASE_MEASURE)
        let_next_kernel_start();

    int64_t row = blockIdx.x;
    int segment = 0, lane = static_cast<int>(threadIdx.x);
    if (scope == SD_SCOPE_WARP) {
        row = row * a.plan.lines + (lane >> a.per_thread.shift);
        lane &= a.plan.lanes - 1;
    } else if (scope != SD_SCOPE_BLOCK) {
        const unsigned block = Ragged ? block_index(a) : blockIdx.x;
        row = divide(a.per_block, block);
        segment = static_cast<int>(block - static_cast<unsigned>(row) * a.per_block.divisor);
    }
    row_part<Op, Registers, Ragged> part(a, row, segment, lane);
    part.load();

    partial whole = {0, 0};
    partial *partials = static_cast<partial *>(a.partials) + row * a.partial_count;
    if (__builtin_expect(phase != SD_PHASE_FINISH, 1)) {
        const bool whole_warp = scope != SD_SCOPE_WARP || a.plan.lanes == SD_WARP;
        if constexpr (!Op::backward) {
            const float max = part.max();
            whole.x = whole_warp ? warp_max(max) : group_max(max, a.plan.lanes);
        }
        with_constant(Op::backward && a.p.log, [&](auto log) {
            whole.y = part.template sum<decltype(log)::value>(a.factors,
                                                              Op::shift_of(a.factors, whole.x));
        });
        whole.y = whole_warp ? warp_sum(whole.y) : group_sum(whole.y, a.plan.lanes);
        if (scope != SD_SCOPE_WARP)
            whole = exchange < Op::backward,
            Ragged || Scope == SD_SCOPE_CLUSTER > (a, mail, whole, segment);
    } else {
        wait_for_previous_kernel();
        whole =
            merge<Op::backward>(a.factors, partials, 1, static_cast<int>(a.partial_count), SD_WARP);
    }
    if (phase == SD_PHASE_MEASURE) {
        if (threadIdx.x == 0)
            partials[segment] = whole;
        return;
    }
    with_constant(a.p.log,
                  [&](auto log) { part.template store<decltype(log)::value>(a.factors, whole); });
}

/* No plan gives part of a warp 32 registers of a plain row. */
template <class Op, bool Ragged, sd_cuda_scope Scope>
const void *rows_kernel(int registers) {
    return address_of(registers == 8    ? softmax_rows<Op, 8, Ragged, Scope>
                      : registers == 16 ? softmax_rows<Op, 16, Ragged, Scope>
                                        : softmax_rows < Op,
                      Scope == SD_SCOPE_WARP ? 16 : 32, Ragged, Scope >);
}

} // namespace sd

#endif
