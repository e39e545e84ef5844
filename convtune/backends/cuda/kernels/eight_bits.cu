// What 8-bit convolutions need around cuDNN. cudnn/zero_points.py explains the corrections.

extern "C" __global__ void correct(
    int* corrections, const signed char* w, long long zero_point, long long terms,
    long long filters) {
  EACH(k, filters) {
    const signed char* own = w + k * terms;
    const long long vectors = offset_of(own) ? 0 : terms / 16;
    int sum = 0;
    for (long long i = 0; i < vectors; i++) {
      const Pack<signed char, 16> pack = reinterpret_cast<const Pack<signed char, 16>*>(own)[i];
      for (signed char weight : pack.at) sum += weight;
    }
    for (long long i = vectors * 16; i < terms; i++) sum += own[i];
    corrections[k] = -zero_point * sum;
  }
}

// Writes a result, given its sum and what the epilogue made of that. Float8 saturates by itself.
template <class T>
__device__ inline void store(T& result, int, Real value, Real) { result = T(value); }
__device__ inline void store(int& result, int sum, Real, Real) { result = sum; }
__device__ inline void store(signed char& result, int, Real value, Real zero_point) {
  result = fmin(fmax(rint(value) + zero_point, Real(-128)), Real(127));
}
__device__ inline void store(unsigned char& result, int, Real value, Real zero_point) {
  result = fmin(fmax(rint(value) + zero_point, Real(0)), Real(255));
}

// The epilogue of 8-bit operands. The sums are integers or floats, or else zero if both are null.
extern "C" __global__ void requantize(
    Stored* result, const int* sums, const float* float_sums, const int* corrections,
    const Stored* z, const Real* bias, const Real* scales, Real alpha, Real beta, Real slope,
    long long function, long long channels, long long channel_step, long long zero_point,
    long long count) {
  EACH(i, count) {
    const long long k = i / channel_step % channels;
    const int sum = (sums ? sums[i] : 0) + (corrections ? corrections[k] : 0);
    Real value[1] = {(float_sums ? float_sums[i] : Real(sum)) * (scales ? scales[k] : alpha)};
    if (z) value[0] += beta * Real(z[i]);
    if (bias) value[0] += bias[k];
    activate(value, function, slope);
    store(result[i], sum, value[0], zero_point);
  }
}
