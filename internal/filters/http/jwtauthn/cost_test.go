package jwtauthn

import (
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"testing"
	"time"

	"github.com/sendling/sendling/internal/message"
)

func BenchmarkRS256(b *testing.B) {
	s := signer{"RS256", "k", must(rsa.GenerateKey(rand.Reader, 2048))}
	for name, count := range map[string]int{"same token": 1, "new tokens": 3 * defaultCacheSize} {
		values := make([]string, count)
		for i := range values {
			values[i] = "Bearer " + s.sign(fmt.Sprintf(`{"iss":"https://idp.test","aud":"api","sub":"user-%d","iat":1,"exp":%d}`, i, time.Now().Unix()+3600))
		}
		b.Run(name, func(b *testing.B) {
			g, req := start(b, oneProvider(`issuer:"https://idp.test" audiences:"api"`+localKeys(s))), get("/")
			next := message.HandlerFunc(func(*message.Request) (*message.Response, error) { return nil, nil })
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				req.Header.Reset()
				req.Header.Add("authorization", values[i%count])
				if refusal := must(g.filter.RoundTrip(req, next)); refusal != nil {
					b.Fatal(refusal.Origin)
				}
			}
		})
	}
}
