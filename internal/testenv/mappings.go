package testenv

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

// Mappings returns how many of a Linux process's mappings overlap the ranges.
// The process's total would say little: each new thread adds several.
func Mappings(t testing.TB, ranges ...[]byte) (n int) {
	t.Helper()
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err != nil {
			t.Fatalf("%q: %v", line, err)
		}
		if slices.ContainsFunc(ranges, func(b []byte) bool {
			lo := reflect.ValueOf(b).Pointer()
			return start < lo+uintptr(len(b)) && lo < end
		}) {
			n++
		}
	}
	return n
}
