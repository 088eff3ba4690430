package scrub

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"html"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sendling/sendling/internal/proptest"
)

const token = "tok_9fQ2+Lm/Zx7=Rb41Ke"

type tally struct {
	replaced int
	faults   []error
}

func (t *tally) Replaced(count int)   { t.replaced += count }
func (t *tally) Unreadable(why error) { t.faults = append(t.faults, why) }

func scrubberOf(secrets ...string) (Scrubber, *tally) {
	seen := new(tally)
	return Scrubber{Set: NewSet(secrets...), Observer: seen}, seen
}

func blanks(text string) string { return strings.Repeat("x", len(text)) }

// cut splits data anywhere, and also makes empty pieces.
func cut(t *rapid.T, data []byte) (pieces [][]byte) {
	from := 0
	for _, at := range slices.Sorted(slices.Values(rapid.SliceOf(rapid.IntRange(0, len(data))).Draw(t, "cuts"))) {
		pieces, from = append(pieces, data[from:at]), at
	}
	return append(pieces, data[from:])
}

// blankedOneByOne tries every spelling at every place.
func blankedOneByOne(input []byte, spellings []string) []byte {
	want := slices.Clone(input)
	for _, spelling := range slices.Compact(slices.Sorted(slices.Values(spellings))) {
		for at := range input {
			if len(spelling) >= MinLength && bytes.HasPrefix(input[at:], []byte(spelling)) {
				copy(want[at:], blanks(spelling))
			}
		}
	}
	return want
}

func streamEqualsWhole(t *rapid.T) {
	// A small alphabet makes secrets overlap themselves and each other.
	secrets := rapid.SliceOfN(rapid.StringMatching(`[ab]{8,12}|[abA/+" <é]{8,50}`), 1, 3).Draw(t, "secrets")
	var all []string
	for _, secret := range secrets {
		all = append(all, spellings(secret)...)
	}
	var input []byte
	for range rapid.IntRange(0, 8).Draw(t, "parts") {
		part := rapid.OneOf(rapid.SampledFrom(all), rapid.StringMatching(`[ab\n ]{0,9}`)).Draw(t, "part")
		if rapid.Bool().Draw(t, "truncated") {
			part = part[:rapid.IntRange(0, len(part)).Draw(t, "length")]
		}
		input = append(input, part...)
	}
	want := blankedOneByOne(input, all)
	scrubber, seen := scrubberOf(secrets...)
	if got := scrubber.whole(input); !bytes.Equal(got, want) {
		t.Fatalf("whole = %q, want %q", got, want)
	}
	inWhole, lent := seen.replaced, slices.Clone(input)
	s, pieces := stream{Scrubber: scrubber}, cut(t, lent)
	var got []byte
	for i, piece := range pieces {
		got = append(got, s.feed(piece, i == len(pieces)-1)...)
	}
	if !bytes.Equal(got, want) || seen.replaced != 2*inWhole || !bytes.Equal(lent, input) {
		t.Fatalf("streamed = %q, want %q; counted %d, want %d; input is now %q", got, want, seen.replaced-inWhole, inWhole, lent)
	}
}

func TestStreamEqualsWhole(t *testing.T) { proptest.Check(t, streamEqualsWhole) }

func TestUsualEchoes(t *testing.T) {
	const secret = `p@ss/w+rd "<&>' é?~~~>>>???`
	scrubber, _ := scrubberOf(secret)
	quoted, _ := json.Marshal(secret)
	for _, echo := range []string{
		secret, string(quoted[1 : len(quoted)-1]), url.QueryEscape(secret), url.PathEscape(secret), html.EscapeString(secret),
		`p@ss\/w+rd \"<&>' \u00e9?~~~>>>???`,
		`p%40ss/w%2Brd%20%22%3C%26%3E%27%20%C3%A9%3F~~~%3E%3E%3E%3F%3F%3F`,
		`p@ss/w+rd &quot;&lt;&amp;&gt;&#x27; é?~~~&gt;&gt;&gt;???`,
	} {
		if got := scrubber.text("(" + echo + ")"); got != "("+blanks(echo)+")" {
			t.Errorf("%s became %s", echo, got)
		}
	}
	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.URLEncoding} {
		for _, before := range []string{"one", "four", "fives"} {
			decoded, err := encoding.DecodeString(scrubber.text(encoding.EncodeToString([]byte(before + secret + "end"))))
			if err != nil || !bytes.HasPrefix(decoded, []byte(before)) || !bytes.HasSuffix(decoded, []byte("end")) {
				t.Fatalf("what surrounds the secret became %q, %v", decoded, err)
			}
			for at := range len(secret) - 1 {
				if bytes.Contains(decoded, []byte(secret[at:at+2])) {
					t.Errorf("%q is left in %q", secret[at:at+2], decoded)
				}
			}
		}
	}
}

func TestShortSecretsAreLeftOut(t *testing.T) {
	if NewSet("", "1234567") != nil || NewSet("12345678") == nil {
		t.Errorf("the limit is not %d bytes", MinLength)
	}
}

func TestWhatIsHeldBack(t *testing.T) {
	scrubber, _ := scrubberOf(token)
	for piece, want := range map[string]string{
		"data: tok\n\n": "data: tok\n\n",
		`{"a":"tok_9"}`: `{"a":"tok_9"}`,
		"a table":       "a table",
		"key=to":        "key=",
		// A right guess and a wrong one look alike.
		"key=tok_9fQ": "key=",
		"key=tok_9fR": "key=",
		"key=tok0000": "key=",
	} {
		s := stream{Scrubber: scrubber}
		if got := string(s.feed([]byte(piece), false)); got != want {
			t.Errorf("of %q, %q was passed on; want %q", piece, got, want)
		}
	}
}

func BenchmarkStream(b *testing.B) {
	source := rand.NewChaCha8([32]byte{})
	random := func(size int) string {
		data := make([]byte, size)
		_, _ = source.Read(data)
		return base64.RawURLEncoding.EncodeToString(data)[:size]
	}
	var text []byte
	for i := 0; len(text) < 32<<10; i++ {
		text = append(text, `{"name":"a repository","private":false,"node_id":"`+random(20+i%200)+`"},`...)
	}
	for name, size := range map[string]int{"8": 8, "40": 40, "1000": 1000} {
		b.Run(name, func(b *testing.B) {
			scrubber, _ := scrubberOf(random(size), random(size))
			s := stream{Scrubber: scrubber}
			b.SetBytes(int64(len(text)))
			b.ReportAllocs()
			for b.Loop() {
				s.feed(text, false)
			}
		})
	}
}
