// The operations of ops.h on an index whose exact rows are in files. They throw RowsError.
#pragma once

#include "ops.h"

namespace foveal {

bool append_paged(const Index& index, int64_t length, const Tensor& keys, const Tensor& values);

Counts attention_paged(const Call& call);

// Requests the rows that score highest against `forecast`, [batch, kv_heads, 1, dim]: for each
// head, as many as its latest round picked.
void request_forecast(const Index& index, int64_t length, const Tensor& forecast);

// Requests the rows that the latest round picked.
void request_recent(const Index& index, int64_t length);

}  // namespace foveal
