/* Depthwise convolution for GPUs, of channels-last data with weights as [down][across][channel].
 *
 * One work-item computes one vec of channels for LINES by SPAN pixels, loading each input once. Neighbouring
 * work-items have neighbouring channels. No load is guarded by a branch, so those of a line are in flight together.
 */

#define VECS (CHANNELS / WIDTH)
#define BANDS CEIL_DIV(OUT_H, LINES)
#define SPANS CEIL_DIV(OUT_W, SPAN)
#define REACH_H ((LINES - 1) * STRIDE_H + (KERNEL_H - 1) * DILATION_H + 1)
#define REACH_W ((SPAN - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W + 1)

/* With several lines, which tap an input line is to each has to be known when compiling. */
#if LINES > 1
#define EACH_INPUT_LINE(i) UNROLL for (int i = 0; i < REACH_H; i++)
#else
#define EACH_INPUT_LINE(i) _Pragma("nounroll") for (int i = 0; i < REACH_H; i += DILATION_H)
#endif

kernel void depthwise_patch(global const X_TYPE *restrict x, global const W_TYPE *restrict w,
                            global const float *restrict bias, global const R_TYPE *restrict residual,
                            global Y_TYPE *restrict y, int items)
{
    const uint id = get_global_id(0), channel = id % VECS * WIDTH, item = id / (VECS * SPANS * BANDS);
    const int first_place = id / VECS % SPANS * SPAN, first_line = id / (VECS * SPANS) % BANDS * LINES;
    if (item >= items)
        return;
    const uint start = X_OFFSET + item * X_ITEM + channel;
    const int top = first_line * STRIDE_H - PAD_H, left = first_place * STRIDE_W - PAD_W;

    vec sum[LINES][SPAN];
    UNROLL for (int l = 0; l < LINES; l++) {
        UNROLL for (int s = 0; s < SPAN; s++)
            sum[l][s] = LOAD(bias + channel);
    }

    EACH_INPUT_LINE(i) {
        vec line[REACH_W];
        UNROLL for (int j = 0; j < REACH_W; j++) {
            const bool inside = (uint)(top + i) < IN_H & (uint)(left + j) < IN_W;
            const vec value = READ(X, x + (start + (inside ? ((top + i) * IN_W + left + j) * CHANNELS : 0)));
            line[j] = inside ? value : ZERO;
        }
        UNROLL for (int l = 0; l < LINES; l++) {
            const int down = i - l * STRIDE_H;
            if (LINES > 1 && (down < 0 || down % DILATION_H || down / DILATION_H >= KERNEL_H))
                continue;
            UNROLL for (int j = 0; j < KERNEL_W; j++) {
                const vec weight = READ(W, w + ((down / DILATION_H * KERNEL_W + j) * CHANNELS + channel));
                UNROLL for (int s = 0; s < SPAN; s++)
                    sum[l][s] += line[s * STRIDE_W + j * DILATION_W] * weight;
            }
        }
    }

    UNROLL for (int l = 0; l < LINES; l++) {
        UNROLL for (int s = 0; s < SPAN; s++) {
            if ((OUT_H % LINES && first_line + l >= OUT_H) || (OUT_W % SPAN && first_place + s >= OUT_W))
                continue;
            const uint at = ((first_line + l) * OUT_W + first_place + s) * CHANNELS + channel;
            if (RESIDUAL)
                sum[l][s] += READ(R, residual + (R_OFFSET + item * R_ITEM + at));
            WRITE(Y, activate(sum[l][s]), y + (Y_OFFSET + item * Y_ITEM + at));
        }
    }
}
