// Package intest times proxytest.Start. It is apart so that the benchmark need not link the proxy.
package intest

import (
	"os"
	"testing"

	"github.com/sendling/sendling/proxy/proxytest"
)

func BenchmarkStart(b *testing.B) {
	path := os.Getenv("BENCH_BOOTSTRAP")
	if path == "" {
		b.Skip("run this with: go run ./bench -scenarios proxytest")
	}
	bootstrap, err := os.ReadFile(path)
	if err != nil {
		b.Fatal(err)
	}
	for b.Loop() {
		proxytest.Start(b, string(bootstrap)).WaitReady()
	}
}
