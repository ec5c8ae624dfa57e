/* Local response normalisation across the channels of VALUES channels-last values. One work-item computes one vec. */

#define BEHIND ((SIZE - 1) / 2)

kernel void lrn(global const X_TYPE *restrict x, global Y_TYPE *restrict y, int items)
{
    const uint id = get_global_id(0);
    const int at = id % (VALUES / WIDTH) * WIDTH, item = id / (VALUES / WIDTH), channel = at % CHANNELS;
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + at;

    float near[WIDTH + SIZE - 1];
    UNROLL for (int i = 0; i < WIDTH + SIZE - 1; i++) {
        near[i] = 0.0f;
        if ((uint)(channel + i - BEHIND) < CHANNELS)
            near[i] = READ_ONE(X, x + i - BEHIND);
    }
    vec squares = ZERO;
    UNROLL for (int i = 0; i < SIZE; i++)
        squares += LOAD(near + i) * LOAD(near + i);
    WRITE(Y, READ(X, x) * exp(-BETA * log(BIAS + ALPHA / SIZE * squares)), y + Y_OFFSET + item * Y_ITEM + at);
}
