package metrics_test

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/examples/metrics"
	"github.com/nearmem/nearmem/numa"
	"github.com/nearmem/nearmem/topology"
)

func TestCollector(t *testing.T) {
	m, err := topology.Synthetic("node:2")
	require.NoError(t, err)
	a, err := alloc.New(alloc.Options{Machine: m})
	require.NoError(t, err)
	defer a.Close()
	for range 2 {
		h, err := a.NewHeap(alloc.HeapOptions{Policy: numa.On(1)})
		require.NoError(t, err)
		b, err := h.Alloc(1000)
		require.NoError(t, err)
		defer b.Free()
	}
	c := metrics.Collector{Allocator: a}
	require.NoError(t, testutil.CollectAndCompare(c, strings.NewReader(`
# HELP nearmem_requested_bytes Memory in live blocks.
# TYPE nearmem_requested_bytes gauge
nearmem_requested_bytes{mechanism="none",policy="on 1"} 2000
nearmem_requested_bytes{mechanism="none",policy="prefer 0"} 0
`), "nearmem_requested_bytes"))
	problems, err := testutil.CollectAndLint(c)
	require.NoError(t, err)
	require.Empty(t, problems)
}
