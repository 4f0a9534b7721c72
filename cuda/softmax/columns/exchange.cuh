/* How the blocks that share a tile of lines turn their partials into those of the whole lines: not
 * at all, within a cluster, or between two launches. */
#ifndef SOFTDOT_CUDA_SOFTMAX_COLUMNS_EXCHANGE_CUH
#define SOFTDOT_CUDA_SOFTMAX_COLUMNS_EXCHANGE_CUH

#include "cuda/softmax/finish.cuh"

namespace sd {

/* Gives each of `lines` lines to a group of 2^log_lanes lanes. Whole warps call body(line, rank,
 * lanes), so some groups get a line that does not exist. */
template <class Body>
SD_DEVICE void for_each_line(int lines, int log_lanes, Body body) {
    const int threads = static_cast<int>(blockDim.x), thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
    for (int first = 0; first + ((thread & -SD_WARP) >> log_lanes) < lines;
         first += threads >> log_lanes)
        body(first + (thread >> log_lanes), thread & ((1 << log_lanes) - 1), 1 << log_lanes);
}

/* Merges the `count` partials at parts[line + i * step]; calls use(line, merged, rank, lanes). */
template <bool Backward, int Together, class Step, class Use>
SD_DEVICE void merge_lines(const sd_softmax_factors &f, const partial *parts, int lines, Step step,
                           int count, int log_lanes, Use use) {
    for_each_line(lines, log_lanes, [&](int line, int rank, int lanes) {
        const partial merged =
            merge<Backward, Together>(f, parts + line, step, line < lines ? count : 0, lanes);
        if (line < lines)
            use(line, merged, rank, lanes);
    });
}

/* A block's tile and segment. In a split, blocks that run together read neighbouring tiles, and so
 * share pages of memory. */
struct block_place {
    unsigned tile;
    int segment;

    SD_DEVICE block_place(const sd_softmax_args &a, bool split) {
        const unsigned block = split ? block_index(a) : blockIdx.x;
        const unsigned quotient = sd_divide(&a.teams.per_block, block),
                       rest = block - quotient * a.teams.per_block.divisor;
        tile = split ? rest : quotient;
        segment = static_cast<int>(split ? quotient : rest);
    }
};

/* Shared memory begins with the wholes, and in a cluster with a row of partials for each block. In
 * a cluster either every block merges every line, or each merges plan.owned of them for all. */
template <bool Backward>
struct line_exchange {
    const sd_softmax_args &a;
    int segment, lines;

    static SD_DEVICE partial *wholes() { return reinterpret_cast<partial *>(dynamic_shared()); }

    /* Comes early, so that the cluster's barrier passes while the loads are on their way. */
    SD_DEVICE void open() const {
        if (a.plan.scope != SD_SCOPE_CLUSTER)
            return;
        const int boxes = threadIdx.x != 0 ? 0 : a.plan.owned ? 2 : 1;
#pragma unroll 1
        for (int which = merged_here() > 0 ? 0 : 1; which < boxes; which++)
            mail(which).expect(which ? lines : merged_here() * segments());
        mailbox::open_all();
    }

    /* Every thread calls this before the first offer. */
    SD_DEVICE void begin() const {
        if (a.plan.scope == SD_SCOPE_CLUSTER)
            mailbox::wait_for_peers();
    }

    /* The block's partial of a line, from a group of lanes that all hold it. */
    SD_DEVICE void offer(int line, partial own, int rank, int lanes) const {
        const int owned = a.plan.owned;
        partial *slot = of_blocks() + segment * pitch() + (line & (owned - 1));
        if (a.plan.scope == SD_SCOPE_CLUSTER && !owned)
            send_to_all(mail(0), slot, own, rank, lanes);
        else if (rank == 0 && owned)
            mail(0).send(slot, line >> (31 - __clz(owned)), own);
        else if (rank == 0)
            wholes()[line] = own;
    }

    /* Waits until the wholes are there. */
    SD_DEVICE void conclude() const {
        if (a.plan.scope == SD_SCOPE_CLUSTER && merged_here() > 0) {
            wait_together(mail(0));
            merge_lines<Backward, 2>(
                a.factors, of_blocks(), merged_here(), pitch(), segments(), a.log_group_of_blocks,
                [&](int line, partial whole, int rank, int lanes) {
                    if (a.plan.owned)
                        send_to_all(mail(1), wholes() + segment * a.plan.owned + line, whole, rank,
                                    lanes);
                    else if (rank == 0)
                        wholes()[line] = whole;
                });
        }
        if (a.plan.owned)
            wait_together(mail(1));
        else
            __syncthreads();
    }

    /* In a split's first launch, this takes the place of the offer. */
    SD_DEVICE void publish(int64_t line, partial own) const {
        static_cast<partial *>(a.partials.data)[line + segment * a.partials.step] = own;
    }

    /* In its last launch, this takes the place of everything else. */
    SD_DEVICE void collect(int64_t first_line) const {
        wait_for_previous_kernel();
        merge_lines<Backward, 4>(a.factors, static_cast<partial *>(a.partials.data) + first_line,
                                 lines, a.partials.step, a.partials.count, a.log_group_of_blocks,
                                 [&](int line, partial whole, int rank, int) {
                                     if (rank == 0)
                                         wholes()[line] = whole;
                                 });
        __syncthreads();
    }

  private:
    static SD_DEVICE mailbox &mail(int which) {
        __shared__ mailbox boxes[2];
        return boxes[which];
    }

    /* Polling takes issue slots from the other blocks, so one warp does it for all. */
    static SD_DEVICE void wait_together(mailbox &box) {
        if (threadIdx.x < SD_WARP)
            box.wait_for_all();
        __syncthreads();
    }

    SD_DEVICE int segments() const {
        return static_cast<int>(a.plan.segments);
    }
    SD_DEVICE partial *of_blocks() const {
        return wholes() + sd_pane_lines(&a.plan);
    }
    SD_DEVICE int pitch() const {
        return sd_exchange_pitch(&a.plan);
    }

    SD_DEVICE int merged_here() const {
        return a.plan.owned ? max(min(lines - segment * a.plan.owned, a.plan.owned), 0) : lines;
    }

    SD_DEVICE void send_to_all(mailbox &box, partial *slot, partial value, int rank,
                               int lanes) const {
#pragma unroll 1
        for (; rank < segments(); rank += lanes)
            box.send(slot, rank, value);
    }
};

} // namespace sd

#endif
