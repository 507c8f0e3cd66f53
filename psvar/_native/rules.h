// The rules of `psvar/optim.py`, with each rounding where numpy has it. optimizers.c includes this
// for each float type, as `real`. In each rule the gradient is `total[i] * scale`.

INLINE void NAME(sgd)(const Rule *rule, real *restrict value, real *restrict velocity,
                      const real *restrict total, real scale, size_t size) {
    real lr = (real)rule->lr, momentum = (real)rule->settings[0];
    if (rule->kind == SGD)
        for (size_t i = 0; i < size; i++) value[i] -= lr * (total[i] * scale);
    else if (rule->kind == MOMENTUM)
        for (size_t i = 0; i < size; i++) {
            velocity[i] = velocity[i] * momentum + total[i] * scale;
            value[i] -= lr * velocity[i];
        }
    else
        for (size_t i = 0; i < size; i++) {
            real grad = total[i] * scale;
            velocity[i] = velocity[i] * momentum + grad;
            value[i] -= lr * (grad + momentum * velocity[i]);
        }
}

INLINE void NAME(adagrad)(const Rule *rule, real *restrict value, real *restrict squares,
                          const real *restrict total, real scale, size_t size) {
    real lr = (real)rule->lr, eps = (real)rule->settings[0], start = (real)rule->settings[1];
    for (size_t i = 0; i < size; i++) {
        real grad = total[i] * scale;
        squares[i] += grad * grad;  // never -0, so adding a start of 0 changes no bit
        value[i] -= grad / (SQRT(squares[i] + start) + eps) * lr;
    }
}

INLINE void NAME(adam)(const Rule *rule, real *restrict value, real *restrict mean,
                       real *restrict squares, const real *restrict total, real scale, size_t size,
                       const real *corrections) {
    real eps = (real)rule->settings[0], beta2 = (real)rule->settings[2];
    real rest1 = (real)(1 - rule->settings[1]), rest2 = (real)(1 - rule->settings[2]);
    real root = corrections ? corrections[0] : 1,
         step = corrections ? corrections[1] : (real)rule->lr;
    for (size_t i = 0; i < size; i++) {
        real grad = total[i] * scale;
        mean[i] += rest1 * (grad - mean[i]);
        squares[i] = squares[i] * beta2 + rest2 * grad * grad;
        value[i] -= step * (mean[i] / (SQRT(squares[i]) / root + eps));
    }
}

INLINE void NAME(ftrl)(const Rule *rule, real *restrict value, real *restrict z, real *restrict n,
                       const real *restrict total, real scale, size_t size) {
    real alpha = (real)rule->settings[0], beta = (real)rule->settings[1];
    real l1 = (real)rule->settings[2], l2 = (real)rule->settings[3];
    for (size_t i = 0; i < size; i++) {
        real grad = total[i] * scale, before = SQRT(n[i]), root = SQRT(n[i] += grad * grad);
        z[i] += grad - (root - before) / alpha * value[i];
        value[i] = ((z[i] < 0 ? -l1 : l1) - z[i]) / ((beta + root) / alpha + l2);
    }
    for (size_t i = 0; i < size; i++) value[i] = (z[i] <= l1) & (z[i] >= -l1) ? 0 : value[i];
}

// A gradient is `total[i] * scale / divisor`, where one of the two is 1. The order of the sum is
// numpy's: eight lanes for up to 128 numbers, and more in two halves.
INLINE real NAME(few_squares)(const real *total, real scale, real divisor, size_t size) {
    real lanes[8] = {0}, grad;
    size_t i = 0;
    for (; i + 8 <= size; i += 8)
#pragma GCC unroll 1  // or it vectorizes the outer loop
        for (size_t k = 0; k < 8; k++)
            grad = total[i + k] * scale / divisor, lanes[k] += grad * grad;
    real sum = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) +
               ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
    for (; i < size; i++) grad = total[i] * scale / divisor, sum += grad * grad;
    return sum;
}

VECTORIZED static real NAME(squares)(const real *total, real scale, real divisor, size_t size) {
    if (size <= 128) return NAME(few_squares)(total, scale, divisor, size);
    size_t half = size / 16 * 8;
    return NAME(squares)(total, scale, divisor, half) +
           NAME(squares)(total + half, scale, divisor, size - half);
}

INLINE void NAME(row_adagrad)(const Rule *rule, real *restrict value, real *restrict sum,
                              const real *restrict total, real scale, real divisor, size_t size) {
    real squares = size <= 128 ? NAME(few_squares)(total, scale, divisor, size)
                               : NAME(squares)(total, scale, divisor, size);
    real rate = (real)rule->lr / (SQRT(*sum += squares / (real)size) + (real)rule->settings[0]);
    for (size_t i = 0; i < size; i++) value[i] -= total[i] * scale / divisor * rate;
}

VECTORIZED static void NAME(update_each)(const void *given, size_t start, size_t stop) {
    enum { TILE = 1024 / sizeof(real) };
    const Operands copy = *(const Operands *)given, *operands = &copy;  // which no row can overlap
    const Rule *rule = &operands->rule;
    const Picked *arrays = operands->arrays;
    size_t width = arrays->bytes / sizeof(real);
    real grad[TILE], divisor = (real)-rule->divisor, reciprocal = 1 / divisor;
    real decay = (real)rule->weight_decay, kept = (real)(1 - rule->lr * rule->weight_decay);
    // Multiplying by the reciprocal is faster, and for a power of two gives the same bits.
    int exponent, is_exact = frexp(divisor, &exponent) == -0.5 && isnormal(reciprocal);
    int shrinks = rule->weight_decay && rule->kind == ADAMW,
        decays = rule->weight_decay && !shrinks;
    for (size_t row = start; row < stop; row++) {
        look_ahead(&operands->totals, row);
        look_ahead(&operands->counts, row);
        for (size_t i = 0; i < operands->array_count; i++) look_ahead(arrays + i, row);
        if (operands->counts.count) ++*(any_u64 *)operands->counts.at[row];
        if (rule->kind == ROW_ADAGRAD) {
            real *value = (real *)arrays[0].at[row], *sum = (real *)arrays[1].at[row];
            const real *total = (const real *)operands->totals.at[row];
            if (is_exact)
                NAME(row_adagrad)(rule, value, sum, total, reciprocal, 1, width);
            else
                NAME(row_adagrad)(rule, value, sum, total, 1, divisor, width);
            continue;
        }
        for (size_t at = 0; at < width; at += TILE) {
            size_t size = width - at < TILE ? width - at : TILE;
            real *value = (real *)arrays[0].at[row] + at, scale = reciprocal;
            real *first = operands->array_count > 1 ? (real *)arrays[1].at[row] + at : NULL;
            real *second = operands->array_count > 2 ? (real *)arrays[2].at[row] + at : NULL;
            const real *total = (const real *)operands->totals.at[row] + at;
            if (decays || !is_exact) {
                for (size_t i = 0; i < size; i++) grad[i] = total[i] / divisor;
                for (size_t i = 0; decays && i < size; i++) grad[i] += decay * value[i];
                total = grad;
                scale = 1;
            }
            for (size_t i = 0; shrinks && i < size; i++) value[i] *= kept;
            if (rule->kind == ADAGRAD)
                NAME(adagrad)(rule, value, first, total, scale, size);
            else if (rule->kind < ADAGRAD)
                NAME(sgd)(rule, value, first, total, scale, size);
            else if (rule->kind == FTRL)
                NAME(ftrl)(rule, value, first, second, total, scale, size);
            else
                NAME(adam)(rule, value, first, second, total, scale, size,
                           operands->corrections.at ? (real *)operands->corrections.at[row] : NULL);
        }
    }
}

#undef real
#undef NAME
#undef SQRT
