// The few functions of torch's stable C interface that the kernels call. Its own headers take far longer to compile.

#pragma once

#include <cstdint>

extern "C" {
using Handle = struct AtenTensorOpaque*;
int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*), void*);
int32_t aoti_torch_get_data_ptr(Handle, void**);
int32_t aoti_torch_get_sizes(Handle, int64_t**);
int32_t aoti_torch_get_strides(Handle, int64_t**);
int32_t aoti_torch_get_dtype(Handle, int32_t*);
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_empty_strided(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Handle*);
}

template <class Element = float>
struct View {
  Element* data;
  int64_t *shape, *strides;

  explicit View(Handle tensor) {
    aoti_torch_get_data_ptr(tensor, (void**)&data);
    aoti_torch_get_sizes(tensor, &shape);
    aoti_torch_get_strides(tensor, &strides);
  }

  Element* at(int64_t first, int64_t second) const { return data + first * strides[0] + second * strides[1]; }
};

inline int32_t new_matrix(int64_t rows, int64_t columns, Handle* matrix) {
  const int64_t shape[] = {rows, columns}, strides[] = {columns, 1};
  return aoti_torch_empty_strided(2, shape, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, matrix);
}
