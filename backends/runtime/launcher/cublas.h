// Matrix products by cuBLASLt.
#pragma once

#include "vendor.h"

namespace hlo {

// In the library's column-major terms: result = op(first) * op(second) + addend + bias.
struct Product : LibraryCall {
  enum { kFirst, kSecond, kAddend, kResult, kWorkspace, kBias };  // its places

  struct Matrix {
    int32_t type, transposed;
    int64_t rows, columns, leading, batch_stride;

    explicit Matrix(Reader& in)
        : type(in.word()),
          transposed(in.word()),
          rows(in.word()),
          columns(in.word()),
          leading(in.word()),
          batch_stride(in.word()) {}
  };

  int32_t compute_type, scale_type, batches;
  int64_t one;  // its bits, in the scale type
  bool has_bias, has_addend;
  std::vector<Matrix> matrices;  // the addend is like the result

  explicit Product(Reader& in)
      : LibraryCall(in),
        compute_type(in.word()),
        scale_type(in.word()),
        batches(in.word()),
        one(in.word()),
        has_bias(in.word()),
        has_addend(in.word()),
        matrices(in.list<Matrix>()) {}

  std::unique_ptr<PlannedCall> plan(const Library& cublas) const override;
};

class PlannedProduct : public PlannedCall {
 public:
  PlannedProduct(const Library& cublas, const Product& product)
      : cublas_(cublas),
        product_(product),
        operation_(cublas.create(kOperation, product.compute_type, product.scale_type)) {
    set(kOperation, operation_, kTransposeFirst, product.matrices[0].transposed);
    set(kOperation, operation_, kTransposeSecond, product.matrices[1].transposed);
    if (product.has_bias) set(kOperation, operation_, kEpilogue, kAddBias);
    for (const Product::Matrix& matrix : product.matrices) {
      layouts_.push_back(cublas.create(kLayout, matrix.type, matrix.rows, matrix.columns, matrix.leading));
      set(kLayout, layouts_.back(), kBatches, product.batches);
      set(kLayout, layouts_.back(), kBatchStride, matrix.batch_stride);
    }
    choose_algorithm();
  }

  void launch(const Slots& slots, CUstream stream) const override {
    const int64_t addend_scale = product_.has_addend ? product_.one : 0;
    auto address = [&](int index) { return product_.places[index].in(slots); };
    if (product_.has_bias) set(kOperation, operation_, kBiasAddress, address(Product::kBias));
    cublas_.call("cublasLtMatmul", cublas_.handle(), operation_.get(), &product_.one, address(Product::kFirst),
                 layout(0), address(Product::kSecond), layout(1), &addend_scale, address(Product::kAddend), layout(2),
                 address(Product::kResult), layout(2), &algorithm_, address(Product::kWorkspace),
                 product_.workspace_bytes, stream);
  }

 private:
  static constexpr const char *kOperation = "cublasLtMatmulDesc", *kLayout = "cublasLtMatrixLayout",
                              *kPreference = "cublasLtMatmulPreference";
  enum { kTransposeFirst = 3, kTransposeSecond = 4, kEpilogue = 7, kBiasAddress = 8 };
  enum { kBatches = 5, kBatchStride = 6 };
  enum { kWorkspaceBytes = 1, kReductions = 3, kFirstAlignment = 5, kLastAlignment = 8 };
  static constexpr uint32_t kAddBias = 4, kReduceInComputeType = 2, kAlignment = 16;

  struct Suggestion {
    uint64_t algorithm[8], rest[4];
  };

  void* layout(int index) const { return layouts_[index].get(); }

  template <typename Value>
  void set(const std::string& kind, const Library::Object& object, int attribute, Value value) const {
    cublas_.call(kind + "SetAttribute", object.get(), attribute, static_cast<const void*>(&value), sizeof value);
  }

  void choose_algorithm() {
    Library::Object preference = cublas_.create(kPreference);
    set(kPreference, preference, kWorkspaceBytes, product_.workspace_bytes);
    set(kPreference, preference, kReductions, kReduceInComputeType);  // so that a result is rounded only once
    for (int attribute = kFirstAlignment; attribute <= kLastAlignment; ++attribute) {
      set(kPreference, preference, attribute, kAlignment);
    }
    std::vector<Suggestion> suggestions(product_.choice + 1);
    int found = 0;
    cublas_.call("cublasLtMatmulAlgoGetHeuristic", cublas_.handle(), operation_.get(), layout(0), layout(1), layout(2),
                 layout(2), preference.get(), static_cast<int>(suggestions.size()), suggestions.data(), &found);
    if (!found) throw std::runtime_error("cuBLASLt has no algorithm for this product");
    algorithm_ = suggestions[found - 1];
  }

  const Library& cublas_;
  const Product& product_;
  Library::Object operation_;
  std::vector<Library::Object> layouts_;
  Suggestion algorithm_;
};

inline std::unique_ptr<PlannedCall> Product::plan(const Library& cublas) const {
  return std::make_unique<PlannedProduct>(cublas, *this);
}

}  // namespace hlo
