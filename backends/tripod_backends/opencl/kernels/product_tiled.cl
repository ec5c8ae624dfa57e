/* Convolution and matrix product for GPUs: an implicit matrix product through local memory.
 *
 * It computes what product_vector.cl does, from weights laid out as [group][tap][k][column] with rows W_ROW apart.
 * A work-group of LANES_DOWN by LANES_ACROSS work-items computes a tile of TILE_ROWS pixels by TILE_COLUMNS columns,
 * SLICE steps of the sum at a time. One work-item holds ROWS pixels by one float4. Neighbouring work-items load
 * neighbouring channels of x and neighbouring columns of w, and store neighbouring columns of y.
 *
 * With constant weights (W_ITEM is 0) a tile runs on from one batch item into the next, which keeps tiles full on
 * small feature maps. Otherwise each item has its own tiles.
 */

#define PIXELS (OUT_H * OUT_W)
#define LANES (LANES_DOWN * LANES_ACROSS)
#define TILE_ROWS (LANES_DOWN * ROWS)
#define TILE_COLUMNS (LANES_ACROSS * WIDTH)
#define BLOCKS CEIL_DIV(COLUMNS, TILE_COLUMNS)
#define STEPS (KERNEL_H * KERNEL_W * DEPTH)
#define X_LOADS (TILE_ROWS * SLICE / LANES)
#define W_LOADS (TILE_COLUMNS * SLICE / LANES)
#define ITEM_ROWS (W_ITEM ? CEIL_DIV(PIXELS, TILE_ROWS) * TILE_ROWS : PIXELS)

kernel __attribute__((reqd_work_group_size(LANES, 1, 1)))
void product_tiled(global const float *restrict x, global const float *restrict w, global const float *restrict bias,
                   global const float *restrict residual, global float *restrict y, int items)
{
    /* The four spare floats keep the rows aligned and spread a column over the memory banks. */
    local float x_tile[SLICE][TILE_ROWS + 4] __attribute__((aligned(16)));
    local float w_tile[SLICE][TILE_COLUMNS] __attribute__((aligned(16)));

    const uint lane = get_local_id(0), id = get_group_id(0);
    const int group = id / BLOCKS % GROUPS;
    const uint first_column = id % BLOCKS * TILE_COLUMNS, first_row = id / (BLOCKS * GROUPS) * TILE_ROWS;
    const uint lane_down = lane / LANES_ACROSS, lane_across = lane % LANES_ACROSS;

    x += X_OFFSET + group * X_GROUP;
    w += W_OFFSET + (int)(first_row / ITEM_ROWS) * W_ITEM + group * W_GROUP;

    /* The pixels that this work-item loads in every slice. Rows past the end get a corner that no tap reaches. */
    int start[X_LOADS], top[X_LOADS], left[X_LOADS];
    UNROLL for (int i = 0; i < X_LOADS; i++) {
        const uint row = first_row + (lane + i * LANES) / SLICE;
        const int item = row / ITEM_ROWS, pixel = row % ITEM_ROWS;
        const bool real = item < items && pixel < PIXELS;
        start[i] = real ? item * X_ITEM : 0;
        top[i] = real ? pixel / OUT_W * STRIDE_H - PAD_H : IN_H;
        left[i] = pixel % OUT_W * STRIDE_W - PAD_W;
    }

    vec sum[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++)
        sum[r] = ZERO;

    for (uint first_step = 0; first_step < STEPS; first_step += SLICE) {
        const uint step = first_step + lane % SLICE;
        const int tap = step / DEPTH, k = step % DEPTH;
        UNROLL for (int i = 0; i < X_LOADS; i++) {
            const int down = top[i] + tap / KERNEL_W * DILATION_H, across = left[i] + tap % KERNEL_W * DILATION_W;
            float value = 0.0f;
            if (step < STEPS && (uint)down < IN_H && (uint)across < IN_W)
                value = x[start[i] + (down * IN_W + across) * X_PIXEL + k];
            x_tile[lane % SLICE][(lane + i * LANES) / SLICE] = value;
        }
        UNROLL for (int i = 0; i < W_LOADS; i++) {
            const int s = (lane + i * LANES) / TILE_COLUMNS, c = (lane + i * LANES) % TILE_COLUMNS;
            const int w_row = first_step + s, w_column = first_column + c;
            float value = 0.0f;
            if (w_row < STEPS && w_column < COLUMNS)
                value = w[w_row * W_ROW + w_column];
            w_tile[s][c] = value;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        UNROLL for (int s = 0; s < SLICE; s++) {
            const vec weight = ((local const vec *)w_tile[s])[lane_across];
            UNROLL for (int r = 0; r < ROWS; r++)
                sum[r] += x_tile[s][lane_down * ROWS + r] * weight;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    const int column = first_column + lane_across * WIDTH;
    UNROLL for (int r = 0; r < ROWS; r++) {
        const uint row = first_row + lane_down * ROWS + r;
        const int item = row / ITEM_ROWS, pixel = row % ITEM_ROWS;
        if (item >= items || pixel >= PIXELS || column >= COLUMNS)
            continue;
        const int at = group * Y_GROUP + pixel * Y_PIXEL + column;
        const int count = COLUMNS % WIDTH ? MIN(WIDTH, COLUMNS - column) : WIDTH;

        float values[WIDTH];
        STORE(sum[r], values);
        UNROLL for (int c = 0; c < WIDTH; c++) {
            if (BIASED && c < count)
                values[c] += bias[group * COLUMNS + column + c];
            if (RESIDUAL && c < count)
                values[c] += residual[R_OFFSET + item * R_ITEM + at + c];
        }
        STORE(activate(LOAD(values)), values);
        UNROLL for (int c = 0; c < WIDTH; c++) {
            if (c < count)
                y[Y_OFFSET + item * Y_ITEM + at + c] = values[c];
        }
    }
}
