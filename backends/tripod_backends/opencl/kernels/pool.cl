/* Max and mean pooling of IMAGES channels-last images. One work-item computes VECTORS vecs of one pixel. */

enum { OP_MAX, OP_MEAN, OP_MEAN_WITH_PADDING };

#define BLOCKS (CHANNELS / (VECTORS * WIDTH))

kernel void pool(global const X_TYPE *restrict x, global Y_TYPE *restrict y, int items)
{
    const uint id = get_global_id(0);
    const int channel = id % BLOCKS * (VECTORS * WIDTH), pixel = id / BLOCKS % (OUT_H * OUT_W);
    const int image = id / (BLOCKS * OUT_H * OUT_W) % IMAGES, item = id / (BLOCKS * OUT_H * OUT_W * IMAGES);
    if (item >= items)
        return;
    x += X_OFFSET + item * X_ITEM + image * (IN_H * IN_W * CHANNELS) + channel;
    y += Y_OFFSET + item * Y_ITEM + (image * (OUT_H * OUT_W) + pixel) * CHANNELS + channel;

    vec result[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++)
        result[v] = OP == OP_MAX ? (vec)(-INFINITY) : ZERO;

    int count = 0;
    for (int i = 0; i < KERNEL_H; i++) {
        for (int j = 0; j < KERNEL_W; j++) {
            const int down = pixel / OUT_W * STRIDE_H + i * DILATION_H - PAD_H;
            const int across = pixel % OUT_W * STRIDE_W + j * DILATION_W - PAD_W;
            const bool inside = (uint)down < IN_H && (uint)across < IN_W;
            /* With ceil_mode a window can reach past the padding, and that part never counts. */
            count += OP == OP_MEAN_WITH_PADDING ? down < IN_H + PAD_BOTTOM && across < IN_W + PAD_RIGHT : inside;
            if (!inside)
                continue;
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const vec value = READ(X, x + (down * IN_W + across) * CHANNELS + v * WIDTH);
                result[v] = OP == OP_MAX ? MAX(result[v], value) : result[v] + value;
            }
        }
    }
    UNROLL for (int v = 0; v < VECTORS; v++)
        WRITE(Y, OP == OP_MAX ? result[v] : result[v] / (float)count, y + v * WIDTH);
}
