package scrub

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/message"
)

// inPieces cuts data to the sizes in turn, and leaves the rest whole.
func inPieces(data, sizes []byte) (all [][]byte) {
	for _, size := range sizes {
		n := min(int(size), len(data))
		all, data = append(all, data[:n]), data[n:]
	}
	return append(all, data)
}

// In text, each byte from 0x80 up stands for a spelling of the secret, which chance would never write.
func FuzzStream(f *testing.F) {
	f.Add(token, "a=\x80&b=\x99\xc1\n\xff tok_9f", []byte{3, 0, 9, 1, 30})
	f.Add("abababab", "ab\x80abab\x81a", []byte{1, 1, 1, 8})
	f.Add("p@ss/w+rd \"<&>' é\t\xff", "\x85\x90\xa0\xb0\xe0\xf0", []byte{17, 40})
	f.Fuzz(func(t *testing.T, secret, text string, sizes []byte) {
		if len(secret) < MinLength || len(secret) > 100 || len(text) > 200 {
			return
		}
		all := slices.Compact(slices.Sorted(slices.Values(spellings(secret))))
		var input []byte
		for _, c := range []byte(text) {
			if c < 0x80 {
				input = append(input, c)
			} else {
				input = append(input, all[int(c)%len(all)]...)
			}
		}
		input = append(input, secret...)
		want := blankedOneByOne(input, append(all, secret))

		scrubber, _ := scrubberOf(secret)
		s, lent := stream{Scrubber: scrubber}, slices.Clone(input)
		var got []byte
		for _, piece := range inPieces(lent, sizes) {
			got = append(got, s.feed(piece, false)...)
		}
		if got = append(got, s.feed(nil, true)...); !bytes.Equal(got, want) || !bytes.Equal(lent, input) {
			t.Fatalf("streamed = %q, want %q; the input is now %q", got, want, lent)
		}
	})
}

// envelopesIn returns the whole gRPC messages at the start of data, each after its flags.
func envelopesIn(data []byte) (messages []string) {
	for len(data) >= 5 && uint64(len(data)-5) >= uint64(binary.BigEndian.Uint32(data[1:])) {
		end := 5 + int(binary.BigEndian.Uint32(data[1:]))
		messages, data = append(messages, string(data[:1])+string(data[5:end])), data[end:]
	}
	return messages
}

// wholeFrames drops an unfinished WebSocket frame, and all from a masked one on.
func wholeFrames(data []byte) []byte {
	rest := data
	for len(rest) >= 2 && rest[1] < maskedBit {
		head, length := 2, uint64(rest[1])
		padded := make([]byte, 8)
		copy(padded, rest[2:])
		switch length {
		case length16:
			head, length = 4, uint64(binary.BigEndian.Uint16(padded))
		case length64:
			head, length = 10, binary.BigEndian.Uint64(padded)
		}
		if len(rest) < head || uint64(len(rest)-head) < length {
			break
		}
		rest = rest[head+int(length):]
	}
	return data[:len(data)-len(rest)]
}

// The upstream frames these replies, and so may frame them wrongly.
func FuzzFramedReply(f *testing.F) {
	f.Add(true, "\x81\x16$\x89\x16$", []byte{1, 5, 20})
	f.Add(true, "\x01\x03tok\x89\x00\x80\x13"+token[3:]+"\x82\x7e\x00\x17-$", []byte{9})
	f.Add(false, "\x00\x00\x00\x00\x17-$\x80\x00\x00\x00\x16$", []byte{2, 10, 19})
	set, all := NewSet(token), slices.Compact(slices.Sorted(slices.Values(spellings(token))))
	f.Fuzz(func(t *testing.T, isWebSocket bool, text string, sizes []byte) {
		input := []byte(strings.ReplaceAll(text, "$", token))
		body := &pieces{left: inPieces(slices.Clone(input), sizes), err: io.EOF}
		req, resp := new(message.Request), replyOf(200, body, "content-type", "application/grpc")
		kinds := func(wire []byte) [2][]string { return [2][]string{envelopesIn(wire)} }
		if isWebSocket {
			req.Upgrade, resp = "websocket", replyOf(101, body)
			kinds = func(wire []byte) [2][]string {
				data, control := messagesIn(wholeFrames(wire))
				return [2][]string{data, control}
			}
		} else if !slices.EqualFunc(envelopesIn(blankedOneByOne(input, all)), envelopesIn(input), func(a, b string) bool { return len(a) == len(b) }) {
			return // A length is the start of the secret, and is blanked with it.
		}
		if err := (Scrubber{Set: set, Observer: new(tally)}).Reply(req, resp); err != nil {
			t.Fatal(err)
		}
		output, err := io.ReadAll(message.BodyReader(resp.Body))
		for kind, want := range kinds(input) {
			for i, m := range want {
				kindSize := min(1, len(m))
				want[i] = m[:kindSize] + string(blankedOneByOne([]byte(m[kindSize:]), all))
			}
			got := kinds(output)[kind]
			if err != nil {
				want = want[:min(len(want), len(got))]
			}
			if !slices.Equal(got, want) {
				t.Errorf("messages = %q, %v; want %q", got, err, want)
			}
		}
	})
}
