package pemtext

import (
	"crypto"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"
)

// DecryptKey is the fix for a key with a password.
const DecryptKey = "decrypt the key, as with openssl pkey -in KEY -out PLAIN"

// leastRSABits is the size below which crypto/rsa loads a key, and then signs nothing with it.
const leastRSABits = 1024

// PrivateKey returns the first key in data, which may be PKCS#1, PKCS#8 or SEC 1. It passes over
// other blocks, such as certificates and the parameters that openssl ecparam writes first.
func PrivateKey(data []byte) (crypto.Signer, error) {
	blocks, fault := decode(data)
	if fault != nil {
		return nil, fault
	}
	key, fault := keyIn(blocks)
	if fault != nil {
		return nil, fault
	}
	return key, nil
}

func isKey(block *pem.Block) bool { return strings.HasSuffix(block.Type, "PRIVATE KEY") }

func keyIn(blocks []*pem.Block) (crypto.Signer, *Fault) {
	i := slices.IndexFunc(blocks, isKey)
	if i < 0 {
		return nil, &Fault{Cause: "it holds no private key" + describeInstead(blocks), Fix: "give a PRIVATE KEY, RSA PRIVATE KEY or EC PRIVATE KEY block"}
	}
	switch block := blocks[i]; {
	case block.Type == "ENCRYPTED PRIVATE KEY" || strings.Contains(block.Headers["Proc-Type"], "ENCRYPTED"):
		return nil, &Fault{Cause: "the key is encrypted", Fix: DecryptKey}
	case block.Type == "OPENSSH PRIVATE KEY":
		return nil, &Fault{Cause: "the key is in OpenSSH's format", Fix: `convert a copy with ssh-keygen -p -N "" -m PKCS8 -f COPY, or make one with openssl genpkey`}
	}
	key := parseKey(blocks[i].Bytes)
	if key == nil {
		// The library's words may quote a part of the key.
		return nil, &Fault{
			Cause: "the key is damaged, or of a kind that is not supported",
			Fix:   "give an RSA or Ed25519 key, or an ECDSA key on the named curve P-256, P-384 or P-521; openssl pkey -check -noout tests one",
		}
	}
	if key, isRSA := key.(*rsa.PrivateKey); isRSA && key.N.BitLen() < leastRSABits {
		return nil, &Fault{Cause: fmt.Sprintf("the RSA key has only %d bits", key.N.BitLen()), Fix: "make one of 2048 bits or more"}
	}
	return key, nil
}

// parseKey does not go by the block's type, which some tools and many people get wrong.
func parseKey(der []byte) crypto.Signer {
	if key, err := x509.ParsePKCS8PrivateKey(der); err == nil {
		signer, _ := key.(crypto.Signer)
		return signer
	}
	if key, err := x509.ParsePKCS1PrivateKey(der); err == nil {
		return key
	}
	if key, err := x509.ParseECPrivateKey(der); err == nil {
		return key
	}
	return nil
}

// describeInstead names the file that was probably taken for the right one.
func describeInstead(blocks []*pem.Block) string {
	for _, block := range blocks {
		switch {
		case strings.HasSuffix(block.Type, "PUBLIC KEY"):
			return ", but a public key"
		case strings.HasSuffix(block.Type, "CERTIFICATE REQUEST"):
			return ", but a request for a certificate"
		case isCertificate(block):
			return ", but a certificate"
		case isKey(block):
			return ", but a private key"
		}
	}
	return ""
}

// Matches reports whether key is the private half of the certificate's.
func Matches(key crypto.Signer, cert *x509.Certificate) bool {
	public, ok := key.Public().(interface{ Equal(crypto.PublicKey) bool })
	return ok && public.Equal(cert.PublicKey)
}

// KeyPair returns a chain with its key, and Leaf set. One text may hold both. If there is no
// pair, it returns what is wrong with each half.
func KeyPair(chainText, keyText []byte) (*tls.Certificate, []*Fault) {
	chainBlocks, chainFault := decode(chainText)
	keyBlocks, keyFault := decode(keyText)
	if !slices.ContainsFunc(chainBlocks, isCertificate) && slices.ContainsFunc(chainBlocks, isKey) &&
		!slices.ContainsFunc(keyBlocks, isKey) && slices.ContainsFunc(keyBlocks, isCertificate) {
		return nil, []*Fault{{Cause: "the certificate's place holds a private key, and the key's a certificate", Fix: "swap the two"}}
	}
	var (
		chain  []*x509.Certificate
		key    crypto.Signer
		faults []*Fault
	)
	if chainFault == nil {
		chain, chainFault = chainIn(chainBlocks)
	}
	if keyFault == nil {
		key, keyFault = keyIn(keyBlocks)
	}
	if chainFault != nil {
		chainFault.Part, faults = Chain, append(faults, chainFault)
	}
	if keyFault != nil {
		keyFault.Part, faults = Key, append(faults, keyFault)
	}
	if faults != nil {
		return nil, faults
	}
	switch i := slices.IndexFunc(chain, func(cert *x509.Certificate) bool { return Matches(key, cert) }); {
	case i < 0:
		return nil, []*Fault{{Key, "private key does not match the certificate", "give the key that the chain's first certificate was issued for"}}
	case i > 0:
		return nil, []*Fault{{Chain, fmt.Sprintf("the key does not match the first certificate, but number %d", i+1), "put that one first, and its issuers after it"}}
	}
	pair := &tls.Certificate{PrivateKey: key, Leaf: chain[0]}
	for _, cert := range chain {
		pair.Certificate = append(pair.Certificate, cert.Raw)
	}
	return pair, nil
}
