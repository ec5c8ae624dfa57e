/* Depthwise convolution for CPU devices, of channels-last data, with weights as [down][across][channel].
 * One work-item computes one vec of channels for SPAN neighbouring pixels of one row, loading each input once.
 */

#define VECS (CHANNELS / WIDTH)
#define SPANS CEIL_DIV(OUT_W, SPAN)
#define REACH ((SPAN - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W + 1)

kernel void depthwise(global const X_TYPE *restrict x, global const W_TYPE *restrict w,
                      global const float *restrict bias, global const R_TYPE *restrict residual,
                      global Y_TYPE *restrict y, int items)
{
    const uint id = get_global_id(0);
    const int channel = id % VECS * WIDTH, first = id / VECS % SPANS * SPAN;
    const int row = id / (VECS * SPANS) % OUT_H, item = id / (VECS * SPANS * OUT_H);
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + channel;
    const int left = first * STRIDE_W - PAD_W;

    vec sum[SPAN];
    UNROLL for (int s = 0; s < SPAN; s++)
        sum[s] = LOAD(bias + channel);

    _Pragma("nounroll") for (int i = 0; i < KERNEL_H; i++) {
        const int down = row * STRIDE_H + i * DILATION_H - PAD_H;
        if ((uint)down >= IN_H)
            continue;
        vec line[REACH];
        UNROLL for (int j = 0; j < REACH; j++) {
            line[j] = ZERO;
            if ((uint)(left + j) < IN_W)
                line[j] = READ(X, x + (down * IN_W + left + j) * CHANNELS);
        }
        UNROLL for (int j = 0; j < KERNEL_W; j++) {
            const vec weight = READ(W, w + (i * KERNEL_W + j) * CHANNELS + channel);
            UNROLL for (int s = 0; s < SPAN; s++)
                sum[s] += line[s * STRIDE_W + j * DILATION_W] * weight;
        }
    }

    UNROLL for (int s = 0; s < SPAN; s++) {
        if (OUT_W % SPAN && first + s >= OUT_W)
            continue;
        const int at = (row * OUT_W + first + s) * CHANNELS + channel;
        if (RESIDUAL)
            sum[s] += READ(R, residual + R_OFFSET + item * R_ITEM + at);
        WRITE(Y, activate(sum[s]), y + Y_OFFSET + item * Y_ITEM + at);
    }
}
