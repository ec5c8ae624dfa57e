/* y = activate(OP(x, b) + c) over strided views, of which the first OPERANDS are used. Copies, transposes, padding
 * and concatenation are this kernel too. One work-item computes one vec along the innermost axis.
 * OP_WHERE is different: it gives b where x is not 0, and c elsewhere.
 *
 * Shapes are arguments here, not constants: a network has hundreds of these steps and only memory limits their speed.
 * Lanes 0 to RANK-1 of `sizes` and of each layout are the axes, innermost first, with that axis counted in vecs.
 * Lane 6 of `sizes` is the work-items of one batch item; lanes 6 and 7 of a layout are its item stride and offset.
 * An operand's _SPLAT is set when it does not vary along the innermost axis.
 * With WHOLE_ROWS, a work-item walks the innermost axis itself, which then has the size 1, and its length in lane 7.
 */

enum {
    OP_COPY, OP_ADD, OP_SUB, OP_MUL, OP_DIV, OP_POW, OP_MAX, OP_MIN, OP_PRELU, OP_EQUAL, OP_LESS, OP_LESS_OR_EQUAL,
    OP_WHERE
};

INLINE vec combine(vec x, vec b)
{
    switch (OP) {
    case OP_ADD: return x + b;
    case OP_SUB: return x - b;
    case OP_MUL: return x * b;
    case OP_DIV: return x / b;
    case OP_POW: return pow(x, b);
    case OP_MAX: return MAX(x, b);
    case OP_MIN: return MIN(x, b);
    case OP_PRELU: return x < 0.0f ? x * b : x;
    case OP_EQUAL: return x == b ? ONE : ZERO;
    case OP_LESS: return x < b ? ONE : ZERO;
    case OP_LESS_OR_EQUAL: return x <= b ? ONE : ZERO;
    default: return x;
    }
}

INLINE int locate(const int *index, int item, int8 layout)
{
    const int strides[6] = {layout.s0, layout.s1, layout.s2, layout.s3, layout.s4, layout.s5};
    int at = layout.s7 + item * layout.s6;
    UNROLL for (int axis = 0; axis < RANK; axis++)
        at += index[axis] * strides[axis];
    return at;
}

#define FETCH(T, from) (T##_SPLAT ? (vec)(READ_ONE(T, from)) : READ(T, from))

kernel void map(global const X_TYPE *x, global const B_TYPE *b, global const C_TYPE *c, global Y_TYPE *y, int8 sizes,
                int8 x_layout, int8 b_layout, int8 c_layout, int8 y_layout, int items)
{
    const uint id = get_global_id(0);
    const uint size[6] = {sizes.s0, sizes.s1, sizes.s2, sizes.s3, sizes.s4, sizes.s5};
    const int item = id / (uint)sizes.s6;
    if (item >= items)
        return;

    int index[RANK];
    uint rest = id - item * sizes.s6;
    UNROLL for (int axis = 0; axis < RANK - 1; axis++) {
        const uint outer = rest / size[axis];
        index[axis] = rest - outer * size[axis];
        rest = outer;
    }
    index[RANK - 1] = rest;

    x += locate(index, item, x_layout);
    b += locate(index, item, b_layout);
    c += locate(index, item, c_layout);
    y += locate(index, item, y_layout);
    for (int i = 0; i < (WHOLE_ROWS ? sizes.s7 : 1); i++) {
        vec value = FETCH(X, x + i * x_layout.s0);
        if (OP == OP_WHERE)
            value = value != 0.0f ? FETCH(B, b + i * b_layout.s0) : FETCH(C, c + i * c_layout.s0);
        else if (OPERANDS > 1)
            value = combine(value, FETCH(B, b + i * b_layout.s0));
        if (OP != OP_WHERE && OPERANDS > 2)
            value += FETCH(C, c + i * c_layout.s0);
        WRITE(Y, activate(value), y + i * y_layout.s0);
    }
}
