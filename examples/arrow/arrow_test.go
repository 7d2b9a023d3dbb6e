// Package arrow_test builds Apache Arrow arrays in nearmem's memory.
package arrow_test

import (
	"testing"

	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/memory"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nearmem/nearmem/alloc"
)

func TestArraysLiveInTheAllocator(t *testing.T) {
	a, err := alloc.New(alloc.Options{})
	require.NoError(t, err)
	mem := memory.NewCheckedAllocator(alloc.NewAdapter(a))
	for range 2 { // The second time, memory is reused and must still start out zero.
		builder := array.NewStringBuilder(mem)
		for i := range 100_000 {
			if i%3 == 0 {
				builder.AppendNull()
			} else {
				builder.Append("value")
			}
		}
		column := builder.NewStringArray()
		builder.Release()
		require.NoError(t, column.ValidateFull())
		assert.Equal(t, 33_334, column.NullN())
		assert.Equal(t, "value", column.Value(99_998))
		assert.True(t, column.IsNull(99_999))
		_, found := a.Find(column.ValueBytes())
		assert.True(t, found)
		column.Release()
	}
	mem.AssertSize(t, 0)
	assert.NoError(t, a.Close())
}
