/* Proves that a device compiles and computes. One work-item squares one value. */

kernel void probe(global float *values)
{
    values[get_global_id(0)] *= values[get_global_id(0)];
}
