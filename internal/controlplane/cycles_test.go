package controlplane

import (
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
)

func TestFindCycles(t *testing.T) {
	tests := []struct {
		name string
		// needs are "FROM CLUSTER" or "FROM CLUSTER SECRET". The clusters a, b and c are static.
		needs []string
		// want is the position and the ring of each problem.
		want []string
	}{
		{"a chain", []string{"ADS a", "CDS ADS", "a b token", "b c cert"}, nil},
		{"two ways to one cluster", []string{"ADS a", "a b token", "a c cert", "b c cert"}, nil},
		{"a secret over ADS for another cluster", []string{"ADS a", "b ADS token"}, nil},
		{"a late cluster from CDS in a file", []string{"ADS a", "a late token"}, nil},
		{"ADS's own secret", []string{"ADS a", "a ADS token"},
			[]string{`a: ADS comes through cluster "a", and cluster "a" needs secret "token" over ADS`}},
		{"ADS's own endpoints", []string{"ADS a", "a ADS"},
			[]string{`a: ADS comes through cluster "a", and cluster "a" needs part of its configuration over ADS`}},
		{"a secret from itself", []string{"ADS a", "a b token", "b b cert"},
			[]string{`b: cluster "b" needs secret "cert" through cluster "b"`}},
		{"three clusters", []string{"a b one", "b c two", "c a three"},
			[]string{`c: cluster "a" needs secret "one" through cluster "b", and cluster "b" needs secret "two" through cluster "c", ` +
				`and cluster "c" needs secret "three" through cluster "a"`}},
		{"a token endpoint from CDS", []string{"ADS a", "CDS ADS", "a late token"},
			[]string{`a: ADS comes through cluster "a", and cluster "a" needs secret "token" through cluster "late", ` +
				`which only CDS can deliver, and CDS comes over ADS`}},
		{"two rings", []string{"a a one", "b b two"},
			[]string{`a: cluster "a" needs secret "one" through cluster "a"`, `b: cluster "b" needs secret "two" through cluster "b"`}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			names := []string{"ADS", "CDS", "a", "b", "c"}
			all := make(map[string]*compile.Resource)
			for _, name := range names {
				all[name] = compiletest.NewResource(t)
			}
			for _, need := range tt.needs {
				words := strings.Fields(need)
				at := all[words[0]].Scope().Field(words[0])
				at.Need(strings.TrimPrefix(words[1], "ADS"))
				if len(words) > 2 {
					at.Use(newSecret(compile.TokenCredential, words[2]))
				}
			}
			FindCycles(map[string]*compile.Resource{"a": all["a"], "b": all["b"], "c": all["c"]}, all["ADS"], all["CDS"])
			var got []string
			for _, name := range names {
				for _, problem := range all[name].Problems() {
					_, ring, _ := strings.Cut(problem.Cause, ": ")
					got = append(got, string(problem.Path)+": "+ring)
				}
			}
			wantLines(t, got, tt.want...)
		})
	}
}
