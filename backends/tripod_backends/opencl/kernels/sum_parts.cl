/* Ends a product whose sum was split: adds up x, which is [part][group][pixel][column] with the columns padded to a
 * multiple of four. One work-item finishes four columns of one pixel.
 */

#include "finish.cl"

#define PART (GROUPS * PIXELS * QUADS)

kernel void sum_parts(global const float4 *restrict x, global const float4 *restrict bias,
                      global const R_TYPE *restrict residual, global Y_TYPE *restrict y, int items)
{
    const uint id = get_global_id(0), at = id % PART, item = id / PART;
    if (item >= items)
        return;
    float4 sum = 0.0f;
    _Pragma("unroll 4") for (uint part = 0; part < PARTS; part++)
        sum += x[(item * PARTS + part) * PART + at];
    finish(sum, item, at / (PIXELS * QUADS), at / QUADS % PIXELS, at % QUADS * 4, bias, residual, y);
}
