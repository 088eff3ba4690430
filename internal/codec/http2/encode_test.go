package http2

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"
	"weak"

	"golang.org/x/net/http2/hpack"

	"github.com/sendling/sendling/internal/message"
)

// encodeRandomBlock encodes a request, a response or a trailer, and returns what it should decode to.
func encodeRandomBlock(e *blockEncoder, random *rand.Rand, variety int) (want []hpack.HeaderField) {
	switch random.IntN(3) {
	case 0:
		path, secret := "/"+strings.Repeat("p", random.IntN(300)), random.IntN(2) == 0
		e.indexed(":method", "GET")
		e.path(path, secret)
		want = append(want, hpack.HeaderField{Name: ":method", Value: "GET"}, hpack.HeaderField{Name: ":path", Value: path, Sensitive: secret})
	case 1:
		status := 200 + random.IntN(3)
		e.status(status)
		want = append(want, hpack.HeaderField{Name: ":status", Value: strconv.Itoa(status)})
	}
	var header message.Header
	for range 1 + random.IntN(24) {
		n := random.IntN(variety)
		f := message.Field{Name: []string{"a", "b", "accept", "x-request-id"}[n%4], Value: strconv.Itoa(n / 4)}
		switch random.IntN(100) {
		case 0:
			f.Value = strings.Repeat("v", []int{0, 126, 127, 128, 255, 5000}[random.IntN(6)])
			f.Secrecy = message.Secrecy(random.IntN(3))
		case 1, 2, 3:
			f.Secrecy = message.Credential
		}
		header.AddField(f)
		want = append(want, hpack.HeaderField{Name: f.Name, Value: f.Value, Sensitive: f.Secrecy != message.Plain})
	}
	e.header(&header)
	return want
}

func TestBlocksDecodeWhileTheTableChanges(t *testing.T) {
	const defaultSize = 4096
	sizes, remembered := []uint32{0, 40, 100, 500, defaultSize, 64 << 10}, 0
	for seed := range uint64(120) {
		random := rand.New(rand.NewPCG(seed, 0))
		variety := []int{4, 20, 60, 400}[seed%4]
		var e blockEncoder
		e.init(sizes[random.IntN(len(sizes))])
		decoder := hpack.NewDecoder(defaultSize, nil)
		for block := range 200 {
			if random.IntN(25) == 0 {
				size := sizes[random.IntN(len(sizes))]
				e.limitTable(size)
				// The peer drops at once what no longer fits, so an index that outlived its entry fails.
				decoder.SetAllowedMaxDynamicTableSize(size)
				decoder.SetMaxDynamicTableSize(min(size, e.hpack.MaxDynamicTableSize()))
			}
			remembered += len(e.known)
			want := encodeRandomBlock(&e, random, variety)
			got, err := decoder.DecodeFull(e.take())
			if err != nil || !slices.Equal(got, want) {
				t.Fatalf("seed %d, block %d: decoded %v (%v), want %v", seed, block, got, err, want)
			}
		}
	}
	if remembered == 0 {
		t.Error("no index was ever remembered")
	}
}

func TestANewTableSizeIsAnnouncedBeforeARememberedField(t *testing.T) {
	var e blockEncoder
	e.init(4096)
	e.status(200)
	equal(t, "block", string(e.take()), "\x88")
	e.limitTable(0)
	e.status(200)
	equal(t, "block", string(e.take()), "\x20\x88")
}

func TestTheTableKeepsNoHeadAlive(t *testing.T) {
	var e blockEncoder
	e.init(4096)
	head := strings.Repeat("namevalue", 400)
	memory := weak.Make(unsafe.StringData(head))
	for range 2 { // The first adds it to the table, and the second remembers its index.
		e.indexed(head[:4], head[4:9])
	}
	runtime.GC()
	equal(t, "head collected", memory.Value() == nil, true)
	equal(t, "remembered fields", len(e.known), 1)
}
