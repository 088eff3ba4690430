package http2

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/proptest"
)

const smuggled = "GET /smuggled HTTP/1.1\r\nhost: b\r\n\r\n"

// draft is a message that can be written in either version, however wrong it is.
type draft struct {
	// start is a request's method and path, or a status.
	start           []string
	fields, trailer []string
	chunks          []string
	hasLength       bool
	// chunkEnd follows the size of each chunk in HTTP/1.1.
	chunkEnd string
	sound    bool
}

func oneOf[T any](t *rapid.T, choices ...T) T { return rapid.SampledFrom(choices).Draw(t, "choice") }

func drawDraft(t *rapid.T, mayHaveBody bool, start ...string) draft {
	d := draft{start: start, hasLength: !mayHaveBody || rapid.Bool().Draw(t, "hasLength"), chunkEnd: "\r\n", sound: true}
	for range rapid.IntRange(0, 4).Draw(t, "fields") {
		d.fields = append(d.fields, oneOf(t, "a", "b", "cookie", "set-cookie", "content_length", "x-transfer-encoding"),
			oneOf(t, "1", "a=b", "a, b", "chunked", "a\tb", "é\xff", `"`, "host: b", strings.Repeat("long", 300)))
	}
	if mayHaveBody {
		d.chunks = rapid.SliceOfN(rapid.SampledFrom([]string{"a", "\r\n", "0\r\n\r\n", smuggled, "HTTP/1.1 200 OK\r\n\r\n", strings.Repeat("z", 5000)}), 0, 3).Draw(t, "chunks")
	}
	if !d.hasLength && rapid.Bool().Draw(t, "hasTrailer") {
		d.fields, d.trailer = append(d.fields, "trailer", "sum"), []string{"sum", "1"}
	}
	if rapid.IntRange(0, 2).Draw(t, "spoilt") == 2 {
		d.spoil(t)
	}
	return d
}

// spoil makes one of the mistakes on which two parsers have been known to disagree.
func (d *draft) spoil(t *rapid.T) {
	d.sound = false
	switch rapid.IntRange(0, 5).Draw(t, "mistake") {
	case 0:
		d.hasLength = d.hasLength && rapid.Bool().Draw(t, "twice")
		d.fields = append(d.fields, oneOf(t, "content-length", "Content-Length", "content-length "), oneOf(t, "0", "1", "01", "+1", "-1", "1, 1", "0x1", "99999", ""))
	case 1:
		d.fields = append(d.fields, oneOf(t, "transfer-encoding", "transfer-encoding\t", " transfer-encoding"), oneOf(t, "chunked", "identity", "gzip, chunked", "Chunked", "\vchunked"))
	case 2:
		d.fields = append(d.fields, oneOf(t, "a", "A", "a:b", "a\r\nb", "", ":path"), oneOf(t, "1\r\ncontent-length: 0", "1\ntransfer-encoding: chunked", "1\rb: 2", "1\r\n 2", "\x00", " 1 ", "1\r\n\r\n"+smuggled))
	case 3:
		d.fields = append(d.fields, oneOf(t, []string{"host", "b"}, []string{"connection", "content-length, a"}, []string{"connection", "close"}, []string{"te", "gzip"}, []string{"upgrade", "h2c"})...)
	case 4:
		d.start[len(d.start)-1] += oneOf(t, " ", "\t", " HTTP/1.1\r\nhost: b\r\n\r\nGET /", "\n", "0")
	case 5:
		d.chunkEnd = oneOf(t, ";a=b\r\n", "\n", " \r\n", ";a=\"\n\"\r\n", "\r", "0000000000000000\r\n")
		if d.trailer != nil {
			d.trailer = append(d.trailer, oneOf(t, []string{"content-length", "1"}, []string{"sum", "2\r\n\r\n" + smuggled}, []string{"host", "b"})...)
		}
	}
}

func (d draft) inHTTP1() []byte {
	lines := func(pairs []string) (text string) {
		for pair := range slices.Chunk(pairs, 2) {
			text += pair[0] + ": " + pair[1] + "\r\n"
		}
		return text + "\r\n"
	}
	text, body := "HTTP/1.1 "+d.start[0]+" Reason\r\n", strings.Join(d.chunks, "")
	if len(d.start) == 2 {
		text = d.start[0] + " " + d.start[1] + " HTTP/1.1\r\nhost: a\r\n"
	}
	if d.hasLength {
		return fmt.Appendf(nil, "%scontent-length: %d\r\n%s%s", text, len(body), lines(d.fields), body)
	}
	// A length that was added by mistake stands alone as often as not.
	if slices.Contains(d.fields, "content-length") && len(d.chunks)%2 == 1 {
		return []byte(text + lines(d.fields) + body)
	}
	text += "transfer-encoding: chunked\r\n" + lines(d.fields)
	for _, chunk := range d.chunks {
		text += fmt.Sprintf("%x%s%s\r\n", len(chunk), d.chunkEnd, chunk)
	}
	return []byte(text + "0\r\n" + lines(d.trailer))
}

func (d draft) inHTTP2(p *peer, id uint32) {
	head := []string{":status", d.start[0]}
	if len(d.start) == 2 {
		head = []string{":method", d.start[0], ":scheme", "http", ":authority", "a", ":path", d.start[1]}
	}
	if d.hasLength {
		head = append(head, "content-length", strconv.Itoa(len(strings.Join(d.chunks, ""))))
	}
	p.headers(id, len(d.chunks)+len(d.trailer) == 0, append(head, d.fields...)...)
	for i, chunk := range d.chunks {
		p.data(id, i == len(d.chunks)-1 && d.trailer == nil, chunk)
	}
	if d.trailer != nil {
		p.headers(id, true, d.trailer...)
	}
}

// onOneConnection writes the drafts one after another.
func onOneConnection(v *httpVersion, drafts ...draft) (wire []byte) {
	if v == version2 {
		return script(func(p *peer) {
			for i, d := range drafts {
				d.inHTTP2(p, uint32(2*i+1))
			}
		})
	}
	for _, d := range drafts {
		wire = append(wire, d.inHTTP1()...)
	}
	return wire
}

// betweenAllVersions also wants each message to arrive that comes before the first spoilt one.
func betweenAllVersions(t *testing.T, forward func(t *rapid.T, from, to *httpVersion, size int) ([]draft, *ledger)) {
	for _, from := range []*httpVersion{version1, version2} {
		for _, to := range []*httpVersion{version1, version2} {
			t.Run(from.name+" to "+to.name, func(t *testing.T) {
				t.Parallel()
				proptest.Check(t, func(t *rapid.T) {
					rapid.SyncTest(t, func(t *rapid.T) {
						drafts, l := forward(t, from, to, oneOf(t, 1<<20, 1000, 61))
						if invented, lost := l.compare(); len(invented)+len(lost) > 0 {
							t.Fatalf("net/http alone read %.400s\nwe alone accepted %.400s", invented, lost)
						}
						sound := slices.IndexFunc(append(drafts, draft{}), func(d draft) bool { return !d.sound })
						if arrived := slices.DeleteFunc(l.read, func(m string) bool { return strings.Contains(m, "/ 502 ") }); len(arrived) < sound {
							t.Fatalf("of %d sound messages, only these arrived: %.400s", sound, arrived)
						}
					})
				})
			})
		}
	}
}

func TestNetHTTPReadsTheRequestsThatWeAccepted(t *testing.T) {
	betweenAllVersions(t, func(t *rapid.T, from, to *httpVersion, size int) (drafts []draft, _ *ledger) {
		for range rapid.IntRange(1, 4).Draw(t, "requests") {
			drafts = append(drafts, drawDraft(t, true, oneOf(t, "POST", "GET", "PUT", "DELETE", "OPTIONS"), oneOf(t, "/", "/a?b=c", "/%0d%0a", "/a/../b;c", "//b/")))
		}
		return drafts, forwardRequests(from, to, onOneConnection(from, drafts...), size)
	})
}

func TestNetHTTPReadsTheResponsesThatWeAccepted(t *testing.T) {
	betweenAllVersions(t, func(t *rapid.T, from, to *httpVersion, size int) (drafts []draft, _ *ledger) {
		var methods []string
		var answers [][]byte
		for range rapid.IntRange(1, 4).Draw(t, "responses") {
			method, status := oneOf(t, "GET", "POST", "HEAD"), oneOf(t, "200", "404", "999", "204", "304")
			hasContent, bodyAnyway := method != "HEAD" && status != "204" && status != "304", rapid.IntRange(0, 3).Draw(t, "bodyAnyway") == 3
			d := drawDraft(t, hasContent || bodyAnyway, status)
			d.sound = d.sound && (hasContent || !bodyAnyway)
			wire := onOneConnection(from, d)
			if rapid.Bool().Draw(t, "interim") {
				hint := []byte("HTTP/1.1 103 Early Hints\r\n\r\n")
				if from == version2 {
					// A literal that no table keeps.
					hint = []byte("\x00\x00\x05\x01\x04\x00\x00\x00\x01\x08\x03103")
				}
				wire = append(hint, wire...)
			}
			drafts, methods, answers = append(drafts, d), append(methods, method), append(answers, wire)
		}
		return drafts, forwardResponses(from, to, methods, answers, size)
	})
}
