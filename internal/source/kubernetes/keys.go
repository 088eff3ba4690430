package kubernetes

import (
	"encoding/pem"
	"fmt"
	"strings"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/secret/tokentext"
	"github.com/sendling/sendling/internal/source"
)

const keyCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

func (s surroundings) planKey(r resource) func(source.Context, *secretsv1.KubernetesKey) source.Plan {
	return func(c source.Context, cfg *secretsv1.KubernetesKey) source.Plan {
		namespace, name := compileName(c.Field("name"), cfg.GetName())
		key := cfg.GetKey()
		if key == "" || strings.Trim(key, keyCharacters) != "" {
			c.Field("key").Fail("this is not the name of a key in a "+r.kind(), "give one of the keys under its data, such as token")
		}
		text := func(o *object) (*source.Value, error) {
			data, present := o.value(key)
			if !present {
				return nil, source.Gone(fmt.Errorf("%v has no key %q", o, key))
			}
			return source.NewText(tokentext.Trim(data), time.Time{}), nil
		}
		return selection{s.compileAPI(c.Field("api"), cfg.GetApi()), r, namespace, []string{name}, text}.plan(source.Text)
	}
}

func (s surroundings) planTLS(c source.Context, cfg *secretsv1.KubernetesTls) source.Plan {
	a := s.compileAPI(c.Field("api"), cfg.GetApi())
	switch name, ok := ParseName(cfg.GetName()); {
	case !ok:
		c.Field("name").Fail("this is not the name of a Secret or a ConfigMap",
			"write kubernetes://[NAMESPACE/]NAME, that with -cacert appended, or configmap://NAMESPACE/NAME")
		return source.Plan{}
	case name.ConfigMap:
		return selection{a, configMaps, name.Namespace, []string{name.Object}, bundleIn}.plan(source.Bundle)
	case name.Bundle:
		return selection{a, secrets, name.Namespace, []string{name.Object + bundleSuffix, name.Object}, bundleIn}.plan(source.Bundle)
	default:
		return selection{a, secrets, name.Namespace, []string{name.Object}, certificateIn}.plan(source.Certificate)
	}
}

// certificateIn and bundleIn follow Istio's order of keys. An empty key is a mistake, and a missing one a withdrawal.
func certificateIn(o *object) (*source.Value, error) {
	lack := source.Gone(fmt.Errorf("%v has neither the keys tls.crt and tls.key, nor cert and key", o))
	for _, keys := range [][2]string{{"cert", "key"}, {"tls.crt", "tls.key"}} {
		chain, hasChain := o.value(keys[0])
		key, hasKey := o.value(keys[1])
		if len(chain) > 0 && len(key) > 0 {
			value, err := source.ParseCertificate(chain, key)
			if err != nil {
				return nil, fmt.Errorf("%v, keys %s and %s: %w", o, keys[0], keys[1], err)
			}
			return value, nil
		} else if hasChain && hasKey {
			lack = fmt.Errorf("%v: the key %s or %s is empty", o, keys[0], keys[1])
		}
	}
	return nil, lack
}

func bundleIn(o *object) (*source.Value, error) {
	lack := source.Gone(fmt.Errorf("%v has neither the key ca.crt nor cacert", o))
	for _, keys := range [][2]string{{"cacert", "crl"}, {"ca.crt", "ca.crl"}} {
		roots, present := o.value(keys[0])
		if len(roots) > 0 {
			lists, err := revocationsIn(o, keys[1])
			if err != nil {
				return nil, err
			}
			value, err := source.ParseBundle(append(lists, roots...))
			if err != nil {
				return nil, fmt.Errorf("%v, key %s: %w", o, keys[0], err)
			}
			return value, nil
		} else if present {
			lack = fmt.Errorf("%v: the key %s is empty", o, keys[0])
		}
	}
	return nil, lack
}

// revocationsIn returns a key's revocation lists alone, so that a certificate among them becomes no root.
func revocationsIn(o *object, key string) (lists []byte, err error) {
	text, _ := o.value(key)
	// Damage leaves no block.
	blocks, _ := pemtext.Decode(text)
	for _, block := range blocks {
		if block.Type == "X509 CRL" {
			lists = append(lists, pem.EncodeToMemory(block)...)
		}
	}
	if len(text) > 0 && lists == nil {
		return nil, fmt.Errorf("%v: the key %s does not hold revocation lists in PEM", o, key)
	}
	return lists, nil
}
