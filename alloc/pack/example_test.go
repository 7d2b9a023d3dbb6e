package pack_test

import (
	"context"
	"fmt"
	"log"

	"github.com/nearmem/nearmem/alloc/pack"
)

func ExampleSolve() {
	plan, err := pack.Solve(context.Background(), []pack.Buffer{
		{Start: 0, End: 2, Size: 1024},
		{Start: 1, End: 3, Size: 512},
		{Start: 2, End: 4, Size: 1024}, // It can take the first one's place.
	}, pack.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(plan.Offsets, plan.Size)
	// Output: [0 1024 0] 1536
}
