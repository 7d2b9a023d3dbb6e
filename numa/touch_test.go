package numa

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPagesInFlightAreNotAstray(t *testing.T) {
	type nodes = map[int]int64
	for name, c := range map[string]struct {
		asked, before, after nodes
		want                 int64
	}{
		"all as asked":         {nodes{0: 8, 1: 8}, nodes{0: 4}, nodes{0: 12, 1: 8}, 0},
		"to a third node":      {nodes{0: 8, 1: 8}, nil, nodes{0: 8, 1: 5, 2: 3}, 3},
		"to the other one":     {nodes{0: 8, 1: 8}, nil, nodes{0: 10, 1: 6}, 2},
		"in flight after":      {nodes{0: 8, 1: 8}, nil, nodes{0: 7, 1: 8}, 0},
		"in flight before":     {nodes{0: 8}, nodes{1: 3}, nodes{0: 8, 1: 4}, 0},
		"astray and in flight": {nodes{0: 8}, nil, nodes{0: 2, 1: 5}, 5},
	} {
		assert.Equal(t, c.want, astray(c.asked, Location{Nodes: c.before}, Location{Nodes: c.after}), name)
	}
}
