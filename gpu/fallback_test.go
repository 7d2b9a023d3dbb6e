package gpu_test

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/gpu/gputest"
)

const mapped = gpu.FlagHostVisible | gpu.FlagHostCoherent

func tableOf(t gputest.Table, heaps []gpu.Heap, types ...gpu.MemoryType) gputest.Table {
	t.Info.Heaps, t.Info.Types, t.TypeBits = heaps, types, 0
	return t
}

func TestAFullDeviceStillTransfers(t *testing.T) {
	for _, table := range []gputest.Table{gputest.Discrete(), gputest.Mobile()} {
		d, _ := simulate(t, table, gpu.Options{Limit: 4 * mib})
		b := must(d.Alloc(gpu.DeviceLocal, mib))
		defer b.Free()
		_, _ = exhaust(t, d, gpu.Request{Size: 64 * kib})
		must(d.Upload(t.Context(), b, 0, random(mib, 1)))
		assert.True(t, bytes.Equal(random(mib, 1), download(t, d, b)))
	}
}

func TestAFullDeviceStillReachesItsSecondChoice(t *testing.T) {
	d, sim := simulate(t, tableOf(gputest.Integrated(),
		[]gpu.Heap{{Size: 256 * mib, DeviceLocal: true}, {Size: 256 * mib, DeviceLocal: true}},
		gpu.MemoryType{Flags: gpu.FlagDeviceLocal | mapped | gpu.FlagHostCached}, gpu.MemoryType{Heap: 1, Flags: gpu.FlagDeviceLocal},
	), gpu.Options{})
	sim.SetBudget(0, 1)
	b := must(d.Alloc(gpu.DeviceLocal, mib))
	defer b.Free()
	require.Nil(t, b.Bytes())
	must(d.Upload(t.Context(), b, 0, random(mib, 1)))
	assert.True(t, bytes.Equal(random(mib, 1), download(t, d, b)))
}

func TestOddHeapsOpen(t *testing.T) {
	const protected = 0x20
	for name, table := range map[string]gputest.Table{
		"a large protected heap does not make the other a BAR": tableOf(gputest.Integrated(),
			[]gpu.Heap{{Size: 512 * mib, DeviceLocal: true}, {Size: 2048 * mib, DeviceLocal: true}},
			gpu.MemoryType{Flags: gpu.FlagDeviceLocal | mapped}, gpu.MemoryType{Heap: 1, Flags: gpu.FlagDeviceLocal | protected}),
		"staging shrinks to fit its heap": tableOf(gputest.Discrete(),
			[]gpu.Heap{{Size: 2048 * mib, DeviceLocal: true}, {Size: 16 * mib}},
			gpu.MemoryType{Flags: gpu.FlagDeviceLocal}, gpu.MemoryType{Heap: 1, Flags: mapped}),
	} {
		t.Run(name, func(t *testing.T) {
			d, _ := simulate(t, table, gpu.Options{})
			b, data := must(d.Alloc(gpu.DeviceLocal, 9*mib)), random(9*mib, 1)
			defer b.Free()
			must(d.Upload(t.Context(), b, 0, data))
			assert.True(t, bytes.Equal(data, download(t, d, b)))
		})
	}
}

func TestLivingOffTheSecondChoiceIsCheap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // A shortage is believed for a time.
		d, sim := simulate(t, gputest.Discrete(), gpu.Options{Spill: true})
		typeOfNext := func() int {
			b := must(d.Alloc(gpu.DeviceLocal, 200*mib))
			defer b.Free()
			return b.Type()
		}
		first := must(d.Alloc(gpu.DeviceLocal, 200*mib))
		sim.SetBudget(0, 300*mib)
		kept := must(d.Alloc(gpu.Upload, 4))
		defer kept.Free()
		require.NotZero(t, typeOfNext())
		must(d.Fill(t.Context(), kept, 0, 4, 0))
		before := sim.Counts()
		assert.Zero(t, testing.AllocsPerRun(20, func() { typeOfNext() }))
		assert.Equal(t, before, sim.Counts())

		require.NoError(t, first.Free())
		first = must(d.Alloc(gpu.DeviceLocal, 200*mib))
		defer first.Free()
		assert.Zero(t, first.Type(), "a free ends the shortage")

		require.NotZero(t, typeOfNext())
		sim.SetBudget(0, 1000*mib)
		time.Sleep(time.Second)
		assert.Zero(t, typeOfNext(), "and so does time")
	})
}

func TestFreedBuffersDoNotPileUpBehindTransfers(t *testing.T) {
	d, sim := simulate(t, gputest.Discrete(), gpu.Options{})
	for range 200 {
		b := must(d.Alloc(gpu.DeviceLocal, 64*mib))
		must(d.Fill(t.Context(), b, 0, 4, 0))
		require.NoError(t, b.Free())
	}
	assert.Less(t, sim.Counts().Peak, int64(1024*mib))
}
