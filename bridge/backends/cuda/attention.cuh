// Implements the ops of bridge/ir/fused/absorbed.py, which skip the queries that are not flagged.
// The bias and the operands with an element for each query are row-major. The rest have the heads
// of a position side by side.

// A block's threads form a square, and each has every kSide-th row and column of a product.
constexpr int kSide = 16, kSquare = kSide * kSide, kTile = 64, kOwnRows = kTile / kSide;

__device__ inline float from_bfloat16(uint32 bits) { return __uint_as_float(bits << 16); }

__device__ inline float from_float16(uint32 bits) {
  const uint32 size = (bits & 0x7fff) << 13, special = size >= 0x7c00 << 13 ? 0x7f800000 : 0;
  const float finite = __uint_as_float(size) * 0x1p112f;  // which is the ratio of the two biases
  return __uint_as_float(__float_as_uint(finite) | special | (bits & 0x8000) << 16);
}

// Adds the product of `left(row, term)` and `right(term, column)` to each thread's `sums`. The
// factors pass through shared memory, kSide terms at a time, and must be zero beyond their ends.
template <int kOwnColumns, typename Left, typename Right>
__device__ void add_product(float (&sums)[kOwnRows][kOwnColumns], int terms, Left left,
                            Right right) {
  __shared__ float lefts[kSide][kTile + 1], rights[kSide][kOwnColumns * kSide + 1];
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  for (int first = 0; first < terms; first += kSide) {
    __syncthreads();
    for (int i = y; i < kTile; i += kSide) lefts[x][i] = left(i, first + x);
    for (int j = x; j < kOwnColumns * kSide; j += kSide) rights[y][j] = right(first + y, j);
    __syncthreads();
    for (int term = 0; term < kSide; ++term) {
#pragma unroll
      for (int k = 0; k < kOwnRows * kOwnColumns; ++k) {
        const int i = k / kOwnColumns, j = k % kOwnColumns;
        sums[i][j] = __fmaf_rn(lefts[term][y + i * kSide], rights[term][x + j * kSide], sums[i][j]);
      }
    }
  }
}

// A block has a tile of one head's queries.
template <float (*kWiden)(uint32), int kWidth>
__device__ void largest_product(const uint16* query, const uint16* keys, const bool* is_wanted,
                                float* largest, int64 heads, int64 key_heads, int64 queries,
                                int64 length) {
  const int64 tiles = (queries + kTile - 1) / kTile, first_query = blockIdx.x % tiles * kTile;
  const int64 batch = blockIdx.x / tiles / heads, head = blockIdx.x / tiles % heads;
  const int64 first_flag = blockIdx.x / tiles * queries + first_query;
  const int rows = minimum<int64>(queries - first_query, kTile);
  const auto counts = [&](int i) { return i < rows && is_wanted[first_flag + i]; };
  const auto larger = [](float a, float b) { return maximum(a, b); };
  const bool has_work = across_lanes<kSquare, kSquare, 1>(float(counts(threadIdx.x)), larger);

  query += ((batch * queries + first_query) * heads + head) * kWidth;
  keys += (batch * length * key_heads + head / (heads / key_heads)) * kWidth;
  const auto of_query = [&](int i, int f) {
    return counts(i) && f < kWidth ? kWiden(query[i * heads * kWidth + f]) : 0.f;
  };
  float found[kOwnRows] = {};
  for (int64 first = 0; has_work && first < length; first += kTile) {
    float sums[kOwnRows][kOwnRows] = {};
    add_product(sums, kWidth, of_query, [&](int f, int j) {
      if (first + j >= length || f >= kWidth) return 0.f;
      return kWiden(keys[(first + j) * key_heads * kWidth + f]);
    });
#pragma unroll
    for (int k = 0; k < kOwnRows * kOwnRows; ++k) {
      found[k / kOwnRows] = maximum(found[k / kOwnRows], fabsf(sums[k / kOwnRows][k % kOwnRows]));
    }
  }

#pragma unroll
  for (int k = 0; k < kOwnRows; ++k) {
    const int i = threadIdx.x / kSide + k * kSide;
    const float of_row = across_lanes<kSquare, kSide, 1>(found[k], larger);
    if (threadIdx.x % kSide == 0 && i < rows) largest[first_flag + i] = counts(i) ? of_row : 0;
  }
}

// A block has a tile of one head's keys, and visits only the range of the absorbed queries.
template <float (*kWiden)(uint32), int kQueryWidth, int kValueWidth>
__device__ void absorbed_grad(const uint16* query, const bool* is_absorbed, const uint16* values,
                              const uint16* bias, const uint16* out, const float* log_sum_exp,
                              const uint16* dout, float* dkeys, int64 heads, int64 queries,
                              int64 keys, int64 bias_per_batch, int64 bias_per_head, float scale) {
  const int64 tiles = (keys + kTile - 1) / kTile, first_key = blockIdx.x % tiles * kTile;
  const int64 batch = blockIdx.x / tiles / heads, head = blockIdx.x / tiles % heads;
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  is_absorbed += blockIdx.x / tiles * queries, log_sum_exp += blockIdx.x / tiles * queries;
  bias += batch * bias_per_batch + head * bias_per_head;

  int start = queries, end = 0;
  for (int i = threadIdx.x; i < queries; i += kSquare) {
    if (is_absorbed[i]) start = minimum(start, i), end = i + 1;
  }
  start = across_lanes<kSquare, kSquare, 1>(start, [](int a, int b) { return minimum(a, b); });
  end = across_lanes<kSquare, kSquare, 1>(end, [](int a, int b) { return maximum(a, b); });

  const auto counts = [&](int i) { return i < end && is_absorbed[i]; };
  const auto of_query = [&](const uint16* tensor, int width, int i, int feature) {
    if (!counts(i) || feature >= width) return 0.f;
    return kWiden(tensor[((batch * queries + i) * heads + head) * width + feature]);
  };
  const auto place_of_key = [&](int j) { return (batch * keys + first_key + j) * heads + head; };
  const auto value = [&](int j, int feature) {
    if (first_key + j >= keys || feature >= kValueWidth) return 0.f;
    return kWiden(values[place_of_key(j) * kValueWidth + feature]);
  };

  constexpr int kOwnFeatures = (kQueryWidth + kSide - 1) / kSide, kLanes = kSquare / kTile;
  __shared__ float expected[kTile], dproduct[kTile][kTile + 1];
  float sums[kOwnRows][kOwnFeatures] = {};
  for (int first = start; first < end; first += kTile) {
    const int own = threadIdx.x / kLanes;
    float sum = 0;
    for (int f = threadIdx.x % kLanes; f < kValueWidth; f += kLanes) {
      sum +=
          of_query(dout, kValueWidth, first + own, f) * of_query(out, kValueWidth, first + own, f);
    }
    sum = across_lanes<kSquare, kLanes, 1>(sum, [](float a, float b) { return a + b; });
    if (threadIdx.x % kLanes == 0) expected[own] = sum;

    float dweights[kOwnRows][kOwnRows] = {};
    add_product(dweights, kValueWidth, value,
                [&](int f, int i) { return of_query(dout, kValueWidth, first + i, f); });
#pragma unroll
    for (int k = 0; k < kOwnRows * kOwnRows; ++k) {
      const int j = y + k / kOwnRows * kSide, i = x + k % kOwnRows * kSide;
      dproduct[j][i] = 0;
      if (!counts(first + i) || first_key + j >= keys) continue;
      const float term = kWiden(bias[(first + i) * keys + first_key + j]);
      const float weight = expf(term - log_sum_exp[first + i]);
      dproduct[j][i] = weight * (dweights[k / kOwnRows][k % kOwnRows] - expected[i]) * scale;
    }
    add_product(
        sums, minimum(end - first, kTile), [&](int j, int i) { return dproduct[j][i]; },
        [&](int i, int f) { return of_query(query, kQueryWidth, first + i, f); });
  }

#pragma unroll
  for (int k = 0; k < kOwnRows * kOwnFeatures; ++k) {
    const int j = y + k / kOwnFeatures * kSide, f = x + k % kOwnFeatures * kSide;
    if (first_key + j >= keys || f >= kQueryWidth) continue;
    dkeys[place_of_key(j) * kQueryWidth + f] = sums[k / kOwnFeatures][k % kOwnFeatures];
  }
}
