/* What is the same for all of a line's elements. Finding it takes hundreds of scalar instructions,
 * so one thread does that for each of a block's lines.
 * That thread leaves a record in shared memory, where it costs the others no registers, and at the
 * end it writes the line's own outputs. */
#ifndef SOFTDOT_CUDA_SOFTMAX_RECORDS_CUH
#define SOFTDOT_CUDA_SOFTMAX_RECORDS_CUH

#include "cuda/softmax/finish.cuh"

namespace sd {

/* A line with options, as a thread finds it. Its elements count from the start of the block's
 * segment, so an int holds their places. */
struct option_line {
    const sd_softmax_problem *p;
    const sd_softmax_options *o;
    sd_line_record &record;
    /* A promise that the mask and the bias are contiguous, and that any cap is a fast one. */
    bool usual = false;

    SD_DEVICE sd_line scalar() const { return {p, o, record.index}; }
};

/* Where element `base` of a line lies in the first `Views` of the main views. */
template <int Views>
SD_DEVICE void locate(const sd_line &line, int64_t base, sd_line_record &record) {
    const sd_softmax_problem &p = *line.p;
    char *at[SD_SOFTMAX_VIEWS];
    const auto move = [&](int64_t count, const int64_t *stride) {
#pragma unroll
        for (int v = 0; v < Views; v++)
            at[v] += count * stride[v];
    };
    memcpy(at, p.data, sizeof at);
    move(base, p.step);
    int64_t index = line.index;
#pragma unroll 1
    for (int d = p.lines.rank - 1; d > 0; d--)
        move(sd_take_step(&line, d, &index), p.lines.stride[d]);
    move(index, p.lines.stride[0]);
#pragma unroll
    for (int v = 0; v < Views; v++)
        record.at[v] = at[v];
}

/* What the causal mask keeps of a segment that starts at `base`, or with a skew just before. */
SD_DEVICE void set_kept(sd_range range, int64_t base, sd_line_record &record) {
    const auto near = [&](int64_t i) {
        return static_cast<int>(sd_max(sd_min(i - base, SD_LONGEST_SEGMENT), -1024));
    };
    record.kept[0] = near(range.first), record.kept[1] = near(range.end);
}

SD_DEVICE void read_inputs(const sd_softmax_args &a, const sd_line &line, sd_line_record &record) {
    record.inputs = sd_inputs_of(&line);
    record.f = a.factors;
    if (sd_has(line.o, SD_LINE_SCALE))
        record.f = sd_factors_of(line.p, line.o, record.inputs.scale);
    record.inputs.late = record.f.late; /* the same, but without a line's own scale it is free */
}

/* A line of a call that has the short cut through its loops, with which every thread can afford a
 * record of its own. A line beyond the last repeats the first. */
struct line_place {
    const sd_softmax_args &a;
    bool live;
    uint32_t outer, inner;

    SD_DEVICE line_place(const sd_softmax_args &args, int64_t line)
        : a(args), live(line < a.p.lines.count), outer(live ? static_cast<uint32_t>(line) : 0),
          inner(sd_take_digit(&outer, &a.per_line)) {}

    SD_DEVICE int64_t offset(const sd_optional_view &view) const {
        return outer * view.stride[0] + inner * view.stride[a.p.lines.rank - 1];
    }

    /* As for a call without options, from element `base` on. */
    SD_DEVICE sd_line_record record(int64_t base) const {
        sd_line_record own = {a.factors};
        own.live = live;
#pragma unroll
        for (int v = 0; v <= SD_IN; v++)
            own.at[v] = a.p.data[v] + outer * a.outer_stride[v] + inner * a.inner_stride[v] +
                        base * a.p.step[v];
        return own;
    }

    SD_DEVICE void set_kept_by(const sd_softmax_options &o, int64_t base,
                               sd_line_record &own) const {
        const int64_t end = o.first_end + offset(o.view[SD_QUERY]);
        set_kept({end - o.window, end}, base, own);
    }
};

/* The records of a block's lines, which end its shared memory. */
struct line_records {
    const sd_softmax_args &a;
    const sd_softmax_options &o;

    /* A plan gives one record to lines that are all alike. */
    SD_DEVICE option_line line(int slot) const {
        auto *end = reinterpret_cast<sd_line_record *>(dynamic_shared() + a.plan.shared_bytes);
        return {&a.p, &o, end[-1 - min(slot, a.plan.records - 1)]};
    }

    /* For the lines from `first` on, and their elements from `base` on. Slots beyond the last line
     * repeat it. located(record) is called as soon as a line's elements could be fetched. A barrier
     * must follow. */
    template <int Views, class Located>
    SD_DEVICE void open(int64_t first, int64_t base, Located located) const {
        each([&](int slot, sd_line_record &record) {
            const sd_line own = {&a.p, &o, sd_min(first + slot, a.p.lines.count - 1)};
            record.index = own.index;
            record.live = own.index == first + slot;
            if (Views > 0)
                locate<Views>(own, base, record);
            if (o.causal)
                set_kept(sd_kept_range(&own), base, record);
            located(record);
#pragma unroll 1
            for (unsigned views = o.present & ((1U << SD_QUERY) - 1); views; views &= views - 1) {
                const int view = __ffs(static_cast<int>(views)) - 1;
                record.start[view] = sd_line_start(&own, view) + base * o.view[view].step;
            }
            read_inputs(a, own, record);
        });
    }

    /* Whether close has anything to write. */
    SD_DEVICE bool have_outputs() const {
        return o.present & (1U << SD_LOGSUMEXP | 1U << SD_DSINK | 1U << SD_STATISTICS);
    }

    /* A barrier must come first. */
    template <bool Backward>
    SD_DEVICE void close() const {
        each([&](int, const sd_line_record &record) {
            const sd_line own = {&a.p, &o, record.index};
            if (record.live && Backward)
                sd_close_gradient(&own, record.totals.sum, false);
            else if (record.live)
                sd_close_with(&own, &record.inputs, record.totals, true, false);
        });
    }

  private:
    template <class Visit>
    SD_DEVICE void each(Visit visit) const {
#pragma unroll 1
        for (int slot = static_cast<int>(threadIdx.x); slot < a.plan.records;
             slot += static_cast<int>(blockDim.x))
            visit(slot, line(slot).record);
    }
};

} // namespace sd

#endif
