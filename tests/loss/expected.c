#include "tests/loss/expected.h"

static bool is_masked(const loss_row *r, int64_t i) {
    return r->bias[i] == -INFINITY && isnan(r->x[i]);
}

static double logit(const loss_row *r, int64_t i) {
    if (is_masked(r, i))
        return -INFINITY;
    const double x = r->x[i];
    const double z =
        r->cap != 0 && x != -INFINITY ? r->cap * tanh(r->scale * x / r->cap) : r->scale * x;
    return r->rounds ? (float)(z + r->bias[i]) : z + r->bias[i];
}

typedef struct row_sums {
    double max, log_sum, entropy, mean_log, slack;
} row_sums;

static row_sums sums_of(const loss_row *r) {
    row_sums s = {-INFINITY, .slack = r->slack * r->scale + 8 * r->unit * r->cap};
    long double sum = 0, weighted = 0, logs = 0;
    for (int64_t i = 0; i < r->classes; i++)
        s.max = logit(r, i) > s.max ? logit(r, i) : s.max;
    for (int64_t i = 0; i < r->classes; i++) {
        const double d = logit(r, i) - s.max;
        sum += exp(d), logs += d, weighted += d > -INFINITY ? exp(d) * d : 0;
    }
    /* An inexact logit may round the other way after its bias. */
    if ((r->rounds && s.slack > 0) || r->unit < ROUNDING)
        s.slack += 2 * r->unit * (fabs(s.max) + 32);
    s.log_sum = (double)logl(sum);
    s.entropy = s.log_sum - (double)(weighted / sum);
    s.mean_log = (double)(logs / r->classes) - s.log_sum;
    return s;
}

static void expect_results(loss_row *r, const row_sums *s, bool bad) {
    const double logsumexp = s->max + s->log_sum;
    for (int64_t j = 0; j < r->targets; j++) {
        double value =
            bad || r->target[j] == IGNORED ? NAN : logit(r, r->target[j]) - s->max - s->log_sum;
        if (r->losses)
            value = (r->smoothing < 1 || isnan(value) ? (r->smoothing - 1) * value : 0) -
                    (r->smoothing > 0 ? r->smoothing * s->mean_log : 0) +
                    r->z_loss * logsumexp * logsumexp;
        const double bound = (16 * r->unit * fmax(1, fabs(value)) + 2 * s->slack) *
                             (1 + 2 * r->z_loss * fabs(logsumexp));
        r->result[j] = r->target[j] == IGNORED ? (estimate){0, 0} : (estimate){value, bound};
    }
    r->entropy =
        (estimate){bad ? NAN : s->entropy, (64 * r->unit + 4 * s->slack) * fmax(1, s->entropy)};
}

void expect_loss(loss_row *r) {
    const row_sums s = sums_of(r);
    bool bad = false, idle = r->dentropy == 0;
    double total = 0, magnitude = 0;
    for (int64_t j = 0; j < r->targets; j++)
        if (r->target[j] != IGNORED) {
            bad |= r->target[j] < 0 || r->target[j] >= r->classes;
            total += r->upstream[j], magnitude += fabs(r->upstream[j]), idle = false;
        }
    expect_results(r, &s, bad);

    const double sign = r->losses ? -1 : 1, growth = 2 * r->z_loss * (s.max + s.log_sum);
    const double uniform = r->smoothing * total / (double)r->classes;
    r->dscale = (estimate){!idle && r->classes > 0 && (bad || isnan(s.log_sum)) ? NAN : 0, 0};
    for (int64_t i = 0; i < r->classes; i++) {
        r->dx[i] = (estimate){0, 0};
        if (idle || is_masked(r, i))
            continue;
        const double d = logit(r, i) - s.max, log_p = d - s.log_sum, p = exp(log_p);
        double spike = 0, spikes = 0;
        for (int64_t j = 0; j < r->targets; j++)
            if (r->target[j] == i)
                spike += (1 - r->smoothing) * r->upstream[j], spikes += fabs(r->upstream[j]);
        const double surprise = p > 0 ? log_p : 0;
        const double dz = sign * (spike + uniform - p * total * (1 + growth)) -
                          r->dentropy * p * (surprise + s.entropy);
        const double size = magnitude * (1 + fabs(growth) + 2 * r->z_loss) +
                            fabs(r->dentropy) * (1 - surprise + 4 * fmax(1, s.entropy));
        const double error = ((16 + 4 * (p > 0 ? -d : 0)) * r->unit + 4 * s.slack) * p * size +
                             16 * r->unit * (spikes + fabs(uniform)) + 0x1p-126 * (1 + size);
        const double a = r->cap != 0 ? fmin(fabs(r->scale * r->x[i] / r->cap), 400) : 0;
        const double slope = 1 / cosh(a) / cosh(a);
        const double slope_error = r->cap != 0 ? (16 + 8 * a) * r->unit + 2 * s.slack / r->cap : 0;
        r->dx[i] = (estimate){bad ? NAN : dz * slope * r->scale,
                              (error + slope_error * fabs(dz)) * slope * r->scale +
                                  0x1p-120 * (1 + size) * (r->cap != 0)};
        if (isfinite(r->x[i])) {
            r->dscale.value += r->dx[i].value * r->x[i] / r->scale;
            r->dscale.bound +=
                (r->dx[i].bound * fabs(r->x[i]) + fabs(r->dx[i].value) * r->slack) / r->scale;
        }
    }
}
