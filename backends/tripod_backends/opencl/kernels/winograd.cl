/* The transforms of Winograd's F(TILE x TILE, 3 x 3), for TILE of 2 or 4. Between them runs one matrix product for
 * each of the PATCH x PATCH positions.
 *
 * Images are channels-last. Transformed data is [position][tile][channel], with positions POSITION floats apart.
 * One work-item transforms one vec of channels of one tile. BRANCHLESS is for GPUs, which wait for a guarded load
 * before they start the next.
 */

#define PATCH (TILE + 2)
#define TILES_ACROSS CEIL_DIV(OUT_W, TILE)
#define TILES (CEIL_DIV(OUT_H, TILE) * TILES_ACROSS)
#define VECS (CHANNELS / WIDTH)

/* Both functions transform, in place, one line whose values are `step` apart. */

INLINE void spread(vec *d, int step)
{
    const vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
#if TILE == 2
    d[0] = d0 - d2;
    d[step] = d1 + d2;
    d[2 * step] = d2 - d1;
    d[3 * step] = d1 - d3;
#else
    const vec d4 = d[4 * step], d5 = d[5 * step];
    const vec even4 = d4 - 4.0f * d2, odd4 = d3 - 4.0f * d1, even1 = d4 - d2, odd1 = d3 - d1;
    d[0] = 4.0f * (d0 - d2) + even1;
    d[step] = even4 + odd4;
    d[2 * step] = even4 - odd4;
    d[3 * step] = even1 + 2.0f * odd1;
    d[4 * step] = even1 - 2.0f * odd1;
    d[5 * step] = d5 - d3 - 4.0f * odd1;
#endif
}

INLINE void gather(vec *m, int step)
{
    const vec sum12 = m[step] + m[2 * step], difference12 = m[step] - m[2 * step];
#if TILE == 2
    m[0] += sum12;
    m[step] = difference12 - m[3 * step];
#else
    const vec sum34 = m[3 * step] + m[4 * step], difference34 = m[3 * step] - m[4 * step];
    m[0] += sum12 + sum34;
    m[step] = difference12 + 2.0f * difference34;
    m[2 * step] = sum12 + 4.0f * sum34;
    m[3 * step] = difference12 + 8.0f * difference34 + m[5 * step];
#endif
}

#ifndef ACTIVATION

BODY void winograd_input_item(uint id, global const float *restrict x, global float *restrict y, int items)
{
    const int channel = id % VECS * WIDTH, tile = id / VECS % TILES, item = id / (VECS * TILES);
    if (item >= items)
        return;
    const int top = tile / TILES_ACROSS * TILE - PAD_H, left = tile % TILES_ACROSS * TILE - PAD_W;
    x += X_OFFSET + item * X_ITEM + channel;
    y += Y_OFFSET + item * Y_ITEM + tile * CHANNELS + channel;

    vec patch[PATCH * PATCH];
    UNROLL for (int i = 0; i < PATCH; i++) {
        UNROLL for (int j = 0; j < PATCH; j++) {
            const bool inside = (uint)(top + i) < IN_H && (uint)(left + j) < IN_W;
            const int at = ((top + i) * IN_W + left + j) * CHANNELS;
#if BRANCHLESS
            const vec value = LOAD(x + (inside ? at : 0));
            patch[i * PATCH + j] = inside ? value : ZERO;
#else
            patch[i * PATCH + j] = inside ? LOAD(x + at) : ZERO;
#endif
        }
        spread(patch + i * PATCH, 1);
    }
    UNROLL for (int j = 0; j < PATCH; j++) {
        spread(patch + j, PATCH);
        UNROLL for (int i = 0; i < PATCH; i++)
            STORE(patch[i * PATCH + j], y + (i * PATCH + j) * POSITION);
    }
}

kernel void winograd_input(global const float *restrict x, global float *restrict y, int items)
{
    winograd_input_item(get_global_id(0), x, y, items);
}

#else

BODY void winograd_output_item(uint id, global const float *restrict x, global const float *restrict bias,
                               global const float *restrict residual, global float *restrict y, int items)
{
    const int channel = id % VECS * WIDTH, tile = id / VECS % TILES, item = id / (VECS * TILES);
    if (item >= items)
        return;
    const int top = tile / TILES_ACROSS * TILE, left = tile % TILES_ACROSS * TILE;
    x += X_OFFSET + item * X_ITEM + tile * CHANNELS + channel;

    vec patch[PATCH * PATCH];
    UNROLL for (int j = 0; j < PATCH; j++) {
        UNROLL for (int i = 0; i < PATCH; i++)
            patch[i * PATCH + j] = LOAD(x + (i * PATCH + j) * POSITION);
        gather(patch + j, PATCH);
    }
    const vec shift = LOAD(bias + channel);
    UNROLL for (int i = 0; i < TILE; i++) {
        gather(patch + i * PATCH, 1);
        UNROLL for (int j = 0; j < TILE; j++) {
            if ((OUT_H % TILE && top + i >= OUT_H) || (OUT_W % TILE && left + j >= OUT_W))
                continue;
            const int at = ((top + i) * OUT_W + left + j) * CHANNELS + channel;
            vec value = patch[i * PATCH + j] + shift;
            if (RESIDUAL)
                value += LOAD(residual + R_OFFSET + item * R_ITEM + at);
            STORE(activate(value), y + Y_OFFSET + item * Y_ITEM + at);
        }
    }
}

kernel void winograd_output(global const float *restrict x, global const float *restrict bias,
                            global const float *restrict residual, global float *restrict y, int items)
{
    winograd_output_item(get_global_id(0), x, bias, residual, y, items);
}

#endif
