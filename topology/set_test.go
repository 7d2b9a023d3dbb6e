package topology

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func list(t testing.TB, s string) Set {
	t.Helper()
	set, err := ParseSet(s)
	require.NoError(t, err)
	return set
}

func TestParseSetAsPeopleTypeIt(t *testing.T) {
	for in, want := range map[string]string{
		"": "", "\n": "", ",": "", "0": "0", "0-3,8\n": "0-3,8", " 0 - 3 , 8 ,": "0-3,8", "8,0-3\r\n": "0-3,8",
		"0-5,3-7,7": "0-7", "0 1 2 4": "0-2,4", "\ufeff2,3": "2-3", "007": "7", "1048575": "1048575", "0-1\x00": "0-1",
	} {
		assert.Equal(t, want, list(t, in).String(), "%q", in)
	}
	for in, reason := range map[string]string{
		"3-1": "runs backwards", "0-99999999999": "above the highest id", "99999999999999999999999": "above the highest id",
		"-1": "want a number", "1-": "want a number", "a": "want a number", "1-2-3": "want a number", "0x1": "want a number", "1.5": "want a number",
	} {
		_, err := ParseSet(in)
		assert.ErrorContains(t, err, reason, "%q", in)
	}
}

func TestSetAgainstMaps(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	random := func() (Set, map[int]bool) {
		m := map[int]bool{}
		for range r.IntN(40) {
			m[r.IntN(70)] = true
		}
		return SetOf(slices.Collect(maps.Keys(m))...), m
	}
	for range 500 {
		s, inS := random()
		u, inU := random()
		for id := -1; id < 72; id++ {
			require.Equal(t, inS[id], s.Has(id))
			require.Equal(t, inS[id] || inU[id], s.Union(u).Has(id))
			require.Equal(t, inS[id] && inU[id], s.Intersect(u).Has(id))
			require.Equal(t, inS[id] && !inU[id], s.Minus(u).Has(id))
		}
		require.Equal(t, slices.Sorted(maps.Keys(inS)), slices.Collect(s.All()))
		require.Equal(t, len(inS), s.Len())
		require.True(t, s.Minus(u).Union(s.Intersect(u)) == s, "equal sets compare equal")
	}
	assert.Panics(t, func() { SetOf(-1) })
	assert.Equal(t, []int{-1, -1, 3, 9}, []int{Set{}.First(), Set{}.Last(), SetOf(3, 9).First(), SetOf(3, 9).Last()})
}

// mask writes s as the kernel would for a machine of the given number of CPUs.
func mask(s Set, cpus int) string {
	words := make([]uint32, (cpus+31)/32)
	for id := range s.All() {
		words[id/32] |= 1 << (id % 32)
	}
	var text []string
	for _, w := range slices.Backward(words) {
		text = append(text, fmt.Sprintf("%08x", w))
	}
	return strings.Join(text, ",") + "\n"
}

func FuzzParseSet(f *testing.F) {
	for _, seed := range []string{"0-3,8", "3-1", " 1 , 2\n", "0-99999999999", "0-1048575"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, in string) {
		if s, err := ParseSet(in); err == nil {
			require.Equal(t, s, list(t, s.String()))
		}
	})
}

func FuzzParseMask(f *testing.F) {
	for _, seed := range []string{"f", "0000,0000ffff\n", "80000000,00000001", ",", "1ffffffff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, in string) {
		if s, err := parseMask(in); err == nil {
			again, err := parseMask(mask(s, s.Last()+2))
			require.NoError(t, err)
			require.Equal(t, s, again)
		}
	})
}
