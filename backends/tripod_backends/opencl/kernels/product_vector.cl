/* Convolution and matrix product for CPU devices: register tiles, no local memory and no barriers.
 *
 * For each of GROUPS groups, y[pixel][column] = sum over taps and DEPTH of x[pixel + tap][k] * w[tap][k][column].
 * x and y are channels-last, X_PIXEL and Y_PIXEL floats from one pixel to the next. One work-item computes ROWS
 * pixels by VECTORS vecs of columns. A block of that many columns starts W_BLOCK floats after the last, and its
 * rows are W_ROW apart; constant weights are packed so that a block is one contiguous panel.
 *
 * The last tile in either direction is moved back to end at the edge, so that the inner loop has no tests. It stores
 * only what its neighbour does not. Taps that fall in the padding read from `zeros`.
 *
 * With SCALED, each column's sum is multiplied by a factor of its own. The factors follow the biases.
 *
 * With PAIRS, the product is pointwise, and channel k below PAIRS is multiplied together with channel PAIRS + k, as
 * pairs.py explains. x then comes from balance.cl. A panel has two rows first, for its columns' sizes and the sums of
 * their own pairs, and then the weights of channels k, PAIRS + k and 2 PAIRS + k side by side.
 */

#define PIXELS (OUT_H * OUT_W)
#define BLOCK (VECTORS * WIDTH)
#define TILES CEIL_DIV(PIXELS, ROWS)
#define BLOCKS CEIL_DIV(COLUMNS, BLOCK)
#define POINTWISE (OUT_W == IN_W && KERNEL_H * KERNEL_W * STRIDE_H * STRIDE_W == 1 && !PADDED)

BODY void product_vector_item(uint id, global const float *restrict x, global const W_TYPE *restrict w,
                              global const float *restrict bias, global const R_TYPE *restrict residual,
                              global const float *restrict zeros, global Y_TYPE *restrict y, int items)
{
    if (id >= items * (GROUPS * BLOCKS * TILES))
        return;

    /* Neighbouring work-items share whichever of the weights and the input is too large to stay in the cache. */
#if WEIGHTS_OUTSIDE
    const int tile = id % TILES, item = id / TILES % items;
    const int block = id / TILES / items % BLOCKS, group = id / TILES / items / BLOCKS;
#else
    const int block = id % BLOCKS, tile = id / BLOCKS % TILES;
    const int group = id / (BLOCKS * TILES) % GROUPS, item = id / (BLOCKS * TILES * GROUPS);
#endif
    const int pixel = MIN(tile * ROWS, PIXELS - ROWS);
    const int column = MIN(block * BLOCK, COLUMNS - BLOCK);

    x += X_OFFSET + item * X_ITEM + group * X_GROUP;
    w += W_OFFSET + item * W_ITEM + group * W_GROUP + (W_BLOCK ? block * W_BLOCK : column);
    /* While the tiles work on one panel, each fetches its share of the next. */
    global const W_TYPE *ahead = w + W_BLOCK + tile * (W_BLOCK / TILES);

    vec sum[ROWS][VECTORS];
#if PAIRS
    global const float *sizes = w;
    x += pixel * X_PIXEL;
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < VECTORS; v++)
            sum[r][v] = -x[r * X_PIXEL + DEPTH] - LOAD(w + BLOCK + v * WIDTH);
    }
    w += 2 * BLOCK;
    _Pragma("nounroll") for (size_t k = 0; k < PAIRS; k++, w += 3 * BLOCK) {
        FETCH_SOON(ahead);
        ahead += CEIL_DIV(3 * BLOCK, TILES);
        vec first[VECTORS], second[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            first[v] = LOAD(w + v * WIDTH);
            second[v] = LOAD(w + BLOCK + v * WIDTH);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++)
                sum[r][v] += (x[r * X_PIXEL + k] + second[v]) * (x[r * X_PIXEL + PAIRS + k] + first[v]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++)
                sum[r][v] += x[r * X_PIXEL + 2 * PAIRS + k] * LOAD(w + 2 * BLOCK + v * WIDTH);
        }
    }
    _Pragma("nounroll") for (size_t k = 3 * PAIRS; k < DEPTH; k++, w += BLOCK) {
        FETCH_SOON(ahead);
        ahead += CEIL_DIV(BLOCK, TILES);
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++)
                sum[r][v] += x[r * X_PIXEL + k] * LOAD(w + v * WIDTH);
        }
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const vec start = BIASED ? LOAD(bias + group * COLUMNS + column + v * WIDTH) : ZERO;
        UNROLL for (int r = 0; r < ROWS; r++)
            sum[r][v] = sum[r][v] * x[r * X_PIXEL + DEPTH + 1] * LOAD(sizes + v * WIDTH) + start;
    }
#else
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const vec start = BIASED && !SCALED ? LOAD(bias + group * COLUMNS + column + v * WIDTH) : ZERO;
        UNROLL for (int r = 0; r < ROWS; r++)
            sum[r][v] = start;
    }

    _Pragma("nounroll") for (int tap = 0; tap < KERNEL_H * KERNEL_W; tap++) {
        global const float *from[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) {
            /* Where tiles never span two lines, saying so turns the addresses into constant offsets. */
            const int line = OUT_W % ROWS ? (uint)(pixel + r) / OUT_W : (uint)pixel / OUT_W;
            const int place = OUT_W % ROWS ? (uint)(pixel + r) % OUT_W : (uint)pixel % OUT_W + r;
            const int down = line * STRIDE_H + tap / KERNEL_W * DILATION_H - PAD_H;
            const int across = place * STRIDE_W + tap % KERNEL_W * DILATION_W - PAD_W;
            if (POINTWISE)
                from[r] = x + pixel * X_PIXEL + r * X_PIXEL;
            else if (!PADDED || ((uint)down < IN_H & (uint)across < IN_W))
                from[r] = x + (down * IN_W + across) * X_PIXEL;
            else
                from[r] = zeros;
        }
        /* Unrolled, this loop makes compilers hoist loads until the sums spill. */
        _Pragma("nounroll") for (size_t k = 0; k < DEPTH; k++) {
            vec weight[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++)
                weight[v] = READ(W, w + v * WIDTH);
            w += W_ROW;
            FETCH_SOON(ahead);
            ahead += CEIL_DIV(BLOCK, TILES);
            UNROLL for (int r = 0; r < ROWS; r++) {
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sum[r][v] += from[r][k] * weight[v];
            }
        }
    }
#endif

#if SCALED
    UNROLL for (int v = 0; v < VECTORS; v++) {
        global const float *own = bias + group * COLUMNS + column + v * WIDTH;
        UNROLL for (int r = 0; r < ROWS; r++)
            sum[r][v] = sum[r][v] * LOAD(own + GROUPS * COLUMNS) + LOAD(own);
    }
#endif

    const int corner = group * Y_GROUP + pixel * Y_PIXEL + column;
    residual += RESIDUAL ? R_OFFSET + item * R_ITEM + corner : 0;
    y += Y_OFFSET + item * Y_ITEM + corner;
    const int skipped_rows = PIXELS % ROWS ? tile * ROWS - pixel : 0;
    const int skipped_columns = COLUMNS % BLOCK ? block * BLOCK - column : 0;

    if (skipped_rows == 0 && skipped_columns == 0) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const int at = r * Y_PIXEL + v * WIDTH;
                WRITE(Y, activate(RESIDUAL ? sum[r][v] + READ(R, residual + at) : sum[r][v]), y + at);
            }
        }
        return;
    }

    /* An edge tile goes through memory, where a loop can index it. */
    float spilled[ROWS][BLOCK];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < VECTORS; v++)
            STORE(sum[r][v], &spilled[r][v * WIDTH]);
    }
    _Pragma("nounroll") for (int r = skipped_rows; r < ROWS; r++) {
        _Pragma("nounroll") for (int c = skipped_columns / WIDTH * WIDTH; c < BLOCK; c += WIDTH) {
            const int at = r * Y_PIXEL + c;
            const vec own = LOAD(&spilled[r][c]), value = activate(RESIDUAL ? own + READ(R, residual + at) : own);
            if (c >= skipped_columns) {
                WRITE(Y, value, y + at);
            } else {
                STORE(value, &spilled[r][c]);
                for (int lane = skipped_columns - c; lane < WIDTH; lane++)
                    WRITE_ONE(Y, spilled[r][c + lane], y + at + lane);
            }
        }
    }
}

kernel void product_vector(global const float *restrict x, global const W_TYPE *restrict w,
                           global const float *restrict bias, global const R_TYPE *restrict residual,
                           global const float *restrict zeros, global Y_TYPE *restrict y, int items)
{
    product_vector_item(get_global_id(0), x, w, bias, residual, zeros, y, items);
}
