/* Reduces dense [OUTER][COUNT][INNER] to [OUTER][INNER]. One work-item computes one vec of the result. */

enum { OP_SUM, OP_MEAN, OP_L2, OP_MAX, OP_MIN };

#define VECS (INNER / WIDTH)

kernel void reduce(global const X_TYPE *restrict x, global Y_TYPE *restrict y, int items)
{
    const uint id = get_global_id(0);
    const int inner = id % VECS * WIDTH, outer = id / VECS % OUTER, item = id / (VECS * OUTER);
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + outer * (COUNT * INNER) + inner;

    vec result = OP == OP_MAX || OP == OP_MIN ? READ(X, x) : ZERO;
    for (int i = 0; i < COUNT; i++) {
        const vec value = READ(X, x + i * INNER);
        switch (OP) {
        case OP_MAX: result = MAX(result, value); break;
        case OP_MIN: result = MIN(result, value); break;
        case OP_L2: result += value * value; break;
        default: result += value;
        }
    }
    result = OP == OP_MEAN ? result / (float)COUNT : OP == OP_L2 ? sqrt(result) : result;
    WRITE(Y, result, y + Y_OFFSET + item * Y_ITEM + outer * INNER + inner);
}
